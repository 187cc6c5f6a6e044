// The page of `fuzz`.

const reachedOf = (tallies) => [Object.values(tallies).filter((cases) => cases > 0).length, Object.keys(tallies).length];

function fuzzVerdict(report) {
  const { failures, coverage } = report;
  const cases = counted(report.cases, 'case');
  const failed = `${commas(sum(failures.map((failure) => failure.failed_cases)))} of ${cases}: ${distinct(failures.map(({ check }) => check)).join(', ')}`;
  let [status, word, headline] = failures.length > 0 ? ['fail', 'FAIL', failed] : ['pass', 'PASS', `No fault in ${cases}`];
  if (report.verdict === 'unchecked') [status, word, headline] = ['unchecked', 'UNCHECKED', `No answer from ${cases}`];
  if (report.interrupted) [status, word] = ['caution', 'INTERRUPTED'];
  return verdictBanner({
    status, word, headline, subject: report.subject ? `around ${report.subject}` : 'generated scenarios',
    facts: [`seed ${report.seed}`, report.implementation],
    figures: [
      [commas(report.cases), 'cases'],
      report.skipped_cases > 0 && [commas(report.skipped_cases), 'more skipped'],
      [reachedOf(coverage.features).join(' of '), 'features'],
      [`${commas(coverage.pairs.reached)} of ${commas(coverage.pairs.possible)}`, 'pairs of features'],
      [reachedOf(coverage.edges).join(' of '), 'edge conditions'],
      [duration(report.seconds), 'to run'],
    ],
  });
}

function shrinkFigures(failure) {
  const nouns = ['rank', 'table', 'step', 'id'];
  return el('p.shrunk', `Case ${failure.case}`, failure.failed_cases > 1 && `, the first of ${commas(failure.failed_cases)} to fail so`,
    failure.shrink_runs > 0 ? [`, shrunk in ${counted(failure.shrink_runs, 'run')}:`,
      nouns.map((noun, i) => chip(`${commas(failure.original[i])} → ${counted(failure[`${noun}s`], noun)}`))] : '.');
}

function failureCard(failure, index) {
  const number = index + 1;
  const world = { findings: [], ...(failure.run && worldOf(failure.run)), replay: failure.replay };
  for (const finding of world.findings) finding.number = number;
  const finding = world.findings.find(({ check }) => check === failure.check) ??
    { number, check: failure.check, message: failure.message, ranks: [], step: -1, table: '' };
  const asRun = () => [
    world.checks && section({ title: 'Checks', level: 4 }, checkGrid([world])),
    worldSections(world, { hasTimeline: Boolean(world.checks), isNested: true }),
  ];
  return findingCard({ number, world, findings: [finding] },
    shrinkFigures(failure), failure.remark && note(`! ${failure.remark}`),
    failure.script && note("The target's own script is ", el('code', failure.script), '.'),
    disclosure('details.more-of', ['The scenario, ', el('code', failure.scenario)], () => copyable('TOML', failure.toml)),
    failure.run ? disclosure('details.more-of', 'Its checks, shards, memory and timeline', asRun)
      : note('It is not drawn, as running it again gave no answer.'));
}

function tallyCard(title, tallies, total, hue) {
  const entries = Object.entries(tallies).sort((a, b) => a[1] - b[1] || (a[0] < b[0] ? -1 : 1));
  return el('div.card.tallies', el('h3', title, chip(reachedOf(tallies).join(' of '))),
    el('dl', entries.map(([name, cases]) => [
      el('dt', name), el('dd', cases === 0 ? el('b.never', '! never') : meter(cases, total, commas(cases), hue)),
    ])));
}

function coverageSection({ coverage, cases }) {
  const { missed } = coverage.pairs;
  return section({ id: 'coverage', title: 'Coverage', remark: 'In how many cases each was reached, the rarest first.' },
    el('div.columns',
      tallyCard('Features', coverage.features, cases, HUES[0]),
      el('div.stack', tallyCard('Edge conditions', coverage.edges, cases, HUES[3]), tallyCard('Checks that compared something', coverage.checks, cases, HUES[1]))),
    missed.length > 0 && disclosure('details.card', `${counted(missed.length, 'pair')} of features never met on one table`,
      () => dataTable(['feature', 'with'], missed, (pair) => pair, 'pair')));
}

function fuzzPage(report) {
  const skipped = Object.entries(report.skipped);
  return [
    fuzzVerdict(report), uncheckedList(report.unchecked), notCoveredList(report.not_covered),
    report.failures.length > 0 && section({ id: 'findings', title: 'Failures', remark: 'The first of each check.' },
      el('div.stack', report.failures.map(failureCard))),
    dataSection(report.data_summary), coverageSection(report),
    skipped.length > 0 && section({ id: 'skipped', title: 'Skipped', remark: 'These cases prove nothing.' },
      el('div.card', dataTable(['cases>', 'reason'], skipped, ([reason, count]) => [commas(count), reason]))),
  ];
}
