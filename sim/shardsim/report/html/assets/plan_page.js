// The page of `plan`, for a scenario or for a plan that TorchRec printed.

function planFigures(world) {
  const shardCount = sum(world.tables.flatMap(({ runs }) => runs.map(([count]) => count)));
  return [[commas(world.size), 'ranks'], [commas(world.tables.length), 'tables'], [commas(shardCount), 'shards']];
}

function estimateVerdict({ subject }, world) {
  const { loads } = world;
  const headline = loads
    ? `The embeddings alone take an estimated ${duration(greatest(loads.milliseconds) / 1e3)} a step, and at most ${bytes(greatest(loads.device_bytes))} on a device`
    : 'Pools alone, whose entries take memory once they are written';
  return verdictBanner({
    status: 'info', word: 'PLAN', headline, subject, facts: [describeWorld(world), 'nothing was run'],
    figures: [...planFigures(world), loads && [bytes(sum([...loads.device_bytes, ...loads.host_bytes])), 'in all']],
  });
}

function printedVerdict({ subject, unchecked }, world, topics) {
  const checked = world.tables.filter((table) => table.is_checked).length;
  const [status, word, headline] = topics.length > 0
    ? ['fail', 'FAIL', `exact-cover, in ${counted(topics.length, 'table')}`]
    : unchecked.length > 0 ? ['unchecked', 'UNCHECKED', `The plan is not whole: ${unchecked[0].message}`]
    : checked === 0 ? ['info', 'PLAN', "The text lists no table's shards, so nothing was checked"]
      : ['pass', 'PASS', `The shards of ${checked} of ${counted(world.tables.length, 'table')} are all listed, and have no gap or overlap`];
  return verdictBanner({ status, word, headline, subject, facts: [`TorchRec's plan for ${describeWorld(world)}`], figures: planFigures(world) });
}

function planPage(report) {
  const world = worldOf(report);
  if (!report.assumed) return [estimateVerdict(report, world), worldSections(world, { hasTimeline: false })];
  const topics = topicsOf([world]);
  const notes = ['assumed', 'dropped'].flatMap((kind) => report[kind].map((each) => ({ kind, ...each })));
  return [
    printedVerdict(report, world, topics), findingSection(topics, [world]), warningList(warningsOf([world])),
    worldSections(world, { hasTimeline: false }),
    notes.length > 0 && section({ id: 'notes', title: 'Assumed and dropped', remark: 'What the text does not settle, and what could not be used.' },
      el('div.card', dataTable(['', 'field', 'why'], notes, ({ kind, field, message }) => [kind, el('code', field), message]))),
  ];
}
