// The page of `run`.

const CHECK_WORDS = { pass: 'passed', fail: 'failed', skipped: 'skipped' };

function runVerdict(report, worlds, topics, unchecked, warnings) {
  const status = report.verdict;
  const withStatus = (wanted) => worlds.filter((world) => world.verdict === wanted);
  const sizesOf = (some) => onWorlds(some.map(({ size }) => size));
  const checks = distinct(topics.map(({ findings }) => findings[0].check));
  const results = worlds.map((world) => world.checks);
  const overall = results[0].map((_, i) => ['fail', 'pass', 'skipped'].find((wanted) => results.some((each) => each[i].status === wanted)));
  const tally = (wanted) => {
    const count = overall.filter((each) => each === wanted).length;
    return count > 0 && [count, `${count === 1 ? 'check' : 'checks'} ${CHECK_WORDS[wanted]}`];
  };
  const schedules = sum(worlds.map((world) => world.schedules));
  const headline = {
    pass: `${report.metadata_only ? 'The layouts are right' : 'Every check that applies holds'} ${sizesOf(worlds)}`,
    fail: `Failed ${sizesOf(withStatus('fail'))}: ${checks.join(', ')}`,
    unchecked: `No answer ${sizesOf(withStatus('unchecked'))}: ${distinct(unchecked.map(({ kind }) => kind)).join(', ')}`,
  }[status];
  return verdictBanner({
    status, word: status.toUpperCase(), headline, subject: report.subject,
    facts: [`seed ${report.seed}`, report.implementation, worlds.length === 1 && status === 'pass' && !report.metadata_only && `digest ${worlds[0].digest}`],
    figures: [
      worlds.length > 1 && [`${withStatus('pass').length} of ${worlds.length}`, 'world sizes pass'],
      ...CHECK_STATUSES.map(tally),
      [commas(sum(results.flat().map(({ compared }) => compared))), 'comparisons'],
      schedules > worlds.length && [commas(schedules), 'schedules'],
      warnings.length > 0 && [commas(warnings.length), warnings.length === 1 ? 'warning' : 'warnings'],
      [duration(report.seconds), 'to run'],
    ],
  });
}

function worldChooser(worlds, first) {
  const body = el('div');
  const show = (world) => fill(body, worldSections(world, { hasTimeline: true }));
  const choice = el('select', { id: 'world', onchange: () => show(worlds[choice.selectedIndex]) },
    worlds.map(({ size, verdict }) => el('option', `${SIGNS[verdict]} ${counted(size, 'rank')}`)));
  choice.selectedIndex = worlds.indexOf(first);
  show(first);
  return [worlds.length > 1 && el('label.chooser', 'The sections below show', choice), body];
}

function verifiedList(runs) {
  const lines = [...new Set(runs.flatMap((run) => run.verified ?? []))].map((line) => {
    const sizes = runs.filter((run) => run.verified.includes(line)).map((run) => run.world_size);
    return el('p', printableLines(sizes.length < runs.length ? `world sizes ${sizes.join(', ')}: ${line}` : line));
  });
  return lines.length > 0 && section({ id: 'verified', title: 'Verified' }, el('div.card', lines));
}

function runPage(report) {
  const worlds = report.runs.map(worldOf);
  const topics = topicsOf(worlds);
  const warnings = warningsOf(worlds);
  const unchecked = warningsOf(worlds, 'unchecked');
  const findings = findingSection(topics, worlds);
  return [
    runVerdict(report, worlds, topics, unchecked, warnings), findings, uncheckedList(unchecked),
    verifiedList(report.runs), notCoveredList(report.not_covered), warningList(warnings), dataSection(report.data_summary),
    section({ id: 'checks', title: 'Checks', remark: 'By world size.' }, checkGrid(worlds, findings?.reveal)),
    worldChooser(worlds, worlds.find((world) => 'remark' in world)),
  ];
}
