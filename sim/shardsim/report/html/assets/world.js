// The sections about one world: its shards, its ranks and its timeline.

/** A run of the document joined with its drawing, and each finding with its place. */
function worldOf({ drawing: drawn, findings = [], ...run }) {
  const placed = findings.map((finding, i) => ({ ...finding, step: finding.step ?? -1, where: finding.where ?? [], ...drawn.places?.[i] }));
  return { ...run, ...drawn, size: run.world_size, findings: placed };
}

function describeWorld({ size, local_size: localSize, groups }) {
  return [
    counted(size, 'rank'),
    localSize > 0 && ` on ${counted(size / localSize, 'host')}`,
    groups && `, as ${groups.length} replicas of ${counted(groups[0].length, 'rank')}`,
  ].filter(Boolean).join('');
}

/** Nested in something else, the sections have lower headings and no place in the top bar. */
function worldSections(world, { hasTimeline, isNested = false }) {
  const head = (id, title, remark) => (isNested ? { title, remark, level: 4 } : { id, title, remark });
  const isScript = 'output' in world;
  // Whatever follows a script's name is the script's.
  const drawing = isScript ? world.replay.replace(' launch ', ' launch --html report.html ') : `${world.replay} --html report.html`;
  const drawAlone = (why) => [note(why), copyable('Draw it', drawing)];
  const hasTables = world.tables?.length > 0;
  const timeline = () => {
    if (world.timeline) return timelinePanel(world);
    if ('remark' in world) return note(world.remark || 'The run stopped before any work.');
    return drawAlone('This page has no timeline of this world size.');
  };
  return [
    isScript && section(head('output', 'Output', `The end of rank 0's, on ${describeWorld(world)}.`),
      world.output ? el('div.card', el('pre.message', printableLines(world.output.trimEnd()))) : note('It printed nothing.')),
    !isScript && section(head('shards', 'Shards', describeWorld(world)),
      hasTables ? shardList(world) : world.tables ? note('No shard was published.') : drawAlone('This page has no room for the shards of this world size.')),
    !isScript && section(head('ranks', 'Memory and traffic', world.loads && "By rank. Estimates are the planner's model, not measurements."),
      hasTables ? rankCharts(world) : note('Without shards, there is nothing to draw.')),
    hasTimeline && section(head('timeline', 'Timeline', world.timeline &&
      `${world.findings.length > 0 ? 'Up to the finding' : 'The first steps'}, in virtual time: it shows order and overlap, not speed.`), timeline()),
  ];
}
