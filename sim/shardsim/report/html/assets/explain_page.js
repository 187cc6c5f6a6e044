// The page of `explain`: who waits for whom in a job that has hung.

const WAITS_PER_PAGE = 8;

function waitRow({ call, waiting, absent, unknown }, isAtFault, placesOf) {
  const side = (caption, ...children) => el('div', el('small', caption), children);
  const onward = distinct(absent.flatMap(placesOf));
  return el('div.stall',
    side(waiting.length === 1 ? 'this rank waits' : 'these ranks wait', rankCells('waits', waiting, isAtFault)),
    el('div.stall-arrow', el('small', 'in'), el('span', call)),
    absent.length > 0 && side('for', rankCells('absent', absent, isAtFault),
      el('small', onward.length > 0 ? `waiting in turn, in row ${ranges(onward)}` : 'in no call'),
      absent.some(isAtFault) && el('small', el('b', `the finding names ${ranksNamed(absent.filter(isAtFault))}`))),
    unknown.length > 0 && side('perhaps for', rankCells('unknown', unknown, isAtFault), el('small', 'of which nothing is known')),
    absent.length + unknown.length === 0 && side('for', el('b', 'no rank that is known')));
}

function waitSection(waits, faulty) {
  const numbers = new Map();
  waits.forEach(({ waiting }, i) => waiting.forEach((rank) => numbers.set(rank, [...numbers.get(rank) ?? [], i + 1])));
  const list = el('ol.wait-list');
  const more = paged(list, waits, WAITS_PER_PAGE, 'wait', (wait) =>
    el('li', waitRow(wait, (rank) => faulty.has(rank), (rank) => numbers.get(rank) ?? [])));
  return waits.length > 0 &&
    section({ id: 'waits', title: 'Who waits for whom', remark: 'The waits nearest to the cause come first.' }, el('div.card', list, more));
}

function causeCard({ check, message, ranks }, i) {
  return el('article.card.finding',
    el('div.finding-head', findingBadge({ number: i + 1, check }), el('h3', check), ranks.length > 0 && chip(ranksNamed(ranks))),
    el('p.message', printableLines(message)));
}

function explainPage(report) {
  const { verdict, headline, subject, findings } = report;
  const causes = el('div.stack');
  const more = paged(causes, findings.map(causeCard), FINDINGS_PER_PAGE, 'finding', (card) => card);
  return [
    verdictBanner({
      status: verdict, word: verdict.toUpperCase(), headline, subject, facts: [report.evidence],
      figures: [[commas(report.world_size), 'ranks'], [commas(report.compared_calls), 'calls compared']],
    }),
    findings.length > 0 && section({ id: 'findings', title: 'Findings' }, causes, more),
    waitSection(report.waits, new Set(findings[0]?.ranks)),
    warningList(report.warnings), uncheckedList(report.unchecked),
    notCoveredList(report.not_covered.map(({ message }) => message)),
    section({ id: 'reproduce', title: 'On a laptop', remark: "Add the script's own arguments." },
      el('div.card', copyable('Run', report.reproduce))),
  ];
}
