// Findings as cards. One kind of trouble with one table is told once, for the first world that had it.

const FINDINGS_PER_PAGE = 4;

/** Gives each finding the number of its topic. A world with a timeline tells it best. */
function topicsOf(worlds) {
  const topics = new Map();
  const captured = worlds.filter((world) => 'remark' in world);
  for (const world of distinct([...captured, ...worlds])) {
    const unmet = (world.unmet ?? []).map((message) => ({
      check: 'unmet requirement', message, ranks: [], step: -1, table: '',
    }));
    for (const finding of [...world.findings, ...unmet]) {
      const key = JSON.stringify([finding.check, finding.table]);
      if (!topics.has(key)) topics.set(key, { number: topics.size + 1, world, findings: [], others: [] });
      const topic = topics.get(key);
      finding.number = topic.number;
      if (topic.world === world) topic.findings.push(finding);
      else topic.others.push(world.size);
    }
  }
  return [...topics.values()];
}

const findingBadge = ({ number, check }) => el('span.badge', { title: `finding ${number}: ${check}` }, `✗ ${number}`);

function findingCard({ number, world, findings, others = [] }, ...extras) {
  const [first] = findings;
  const place = placeOf(world, first);
  return el('article.card.finding', { id: `finding-${number}` },
    el('div.finding-head', findingBadge(first), el('h3', first.check),
      world.size && chip(`world size ${world.size}`),
      first.step >= 0 && chip(`step ${first.step}`),
      first.ranks.length > 0 && chip(ranksNamed(first.ranks)),
      first.table && chip(`table ${first.table}`),
      others.length > 0 && el('span.likewise', `likewise ${onWorlds(others)}`)),
    findings.map(({ message }) => el('p.message', printableLines(message))),
    place && el('div.place', place),
    copyable('Replay', world.replay), extras);
}

/** The section has `reveal(number)`, which goes to a topic's card. */
function findingSection(topics, worlds) {
  if (topics.length === 0) return null;
  const list = el('div.stack');
  const more = paged(list, topics, FINDINGS_PER_PAGE, 'finding', (topic) => findingCard(topic));
  const untold = sum(worlds.map((world) => (world.finding_count ?? world.findings.length) - world.findings.length));
  const result = section({ id: 'findings', title: 'Findings' }, list, more,
    untold > 0 && note(`The page leaves out ${counted(untold, 'finding')}, which `, el('code', '--json'), ' lists.'));
  result.reveal = (number) => {
    while (list.children.length < number) more.click();
    jumpTo(list.children[number - 1]);
  };
  return result;
}

function warningsOf(worlds, member = 'warnings') {
  const topics = new Map();
  for (const world of worlds) {
    for (const warning of world[member]) {
      const key = JSON.stringify([warning.kind, warning.table]);
      if (!topics.has(key)) topics.set(key, { ...warning, sizes: [] });
      const topic = topics.get(key);
      if (topic.sizes.at(0) === world.size) topic.message += `\n${warning.message}`;
      topic.sizes.push(world.size);
    }
  }
  return [...topics.values()].map((topic) => ({ ...topic, where: worlds.length > 1 && onWorlds(topic.sizes) }));
}
