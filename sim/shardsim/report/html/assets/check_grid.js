// Checks by world size.

const CHECK_STATUSES = ['pass', 'fail', 'skipped'];

function checkCell(world, check, reveal) {
  const finding = world.findings.find((each) => each.check === check.name);
  const tip = () => [
    `${check.name} ${onWorlds([world.size])}: ${check.status}`,
    check.status === 'skipped' ? check.reason : `${commas(check.compared)} compared`,
    finding && `finding ${finding.number}: ${finding.message}`,
  ];
  return el(`td.cell.${check.status}`, {
    tip, class: { marked: check.status === 'fail' }, 'data-world': world.size, onclick: () => finding && reveal?.(finding.number),
  }, el('span', SIGNS[check.status]));
}

function checkDetail(results) {
  if (results.every(({ status }) => status === 'skipped')) return results.at(-1).reason;
  const kinds = ['exact', 'bounded', 'inconclusive'].map((kind) => [kind, sum(results.map((result) => result[kind]))]);
  return kinds.filter(([, count]) => count > 0).map(([kind, count]) => `${commas(count)} ${kind}`).join(', ');
}

function checkGrid(worlds, reveal) {
  const columns = worlds.map((world) => world.checks);
  const rows = columns[0].map(({ name }, i) => {
    const results = columns.map((checks) => checks[i]);
    const compared = sum(results.map((result) => result.compared));
    return el('tr', { class: { failed: results.some(({ status }) => status === 'fail'), idle: results.every(({ status }) => status === 'skipped') } },
      el('th', { scope: 'row' }, name),
      results.map((result, column) => checkCell(worlds[column], result, reveal)),
      el('td.number', compared > 0 && commas(compared)), el('td.detail', checkDetail(results)));
  });
  const head = el('tr', el('th', { scope: 'col' }, 'ranks'), worlds.map(({ size }) => el('th.size', { scope: 'col' }, size)),
    el('th.number', { scope: 'col' }, 'compared'), el('td'));
  const key = (status, meaning) => el('li', el(`span.cell.${status}`, el('span', SIGNS[status])), meaning);
  return el('div.card', drawing('div.scroll', 'Checks by world size', el('table.grid', el('thead', head), el('tbody', rows))),
    el('ul.legend', key('pass', 'passed'), key('fail', 'failed'), key('skipped', 'skipped: it could not have failed')));
}
