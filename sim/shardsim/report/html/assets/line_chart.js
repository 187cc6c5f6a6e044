// Rates as curves. Each has a sign and a dash of its own besides its hue.

/** A series is {name, sign, dash, hue, points}, and a point {x, y, tip, isChosen}. Rates are 0 to 1. */
function lineChart({ title, series, xTitle, xTicks, xRange, divider }) {
  const rates = series.flatMap(({ points }) => points.map(({ y }) => y));
  const low = Math.max(0, Math.floor(10 * least(rates)) / 10);
  const high = Math.min(1, Math.max(Math.ceil(10 * greatest(rates)) / 10, low + 0.1));
  const across = (x) => (xRange[1] > xRange[0] ? (100 * (x - xRange[0])) / (xRange[1] - xRange[0]) : 50);
  const down = (y) => (100 * (high - y)) / (high - low || 1);
  const colour = ({ hue }) => ({ style: { '--hue': hue ?? 0 }, class: { neutral: hue === undefined } });
  const curve = (each, d) => svg('path.curve', { d, 'stroke-dasharray': each.dash, ...colour(each) });
  const marker = (each, { x, y, tip, isChosen }) => el('span.point', {
    tip, class: { ...colour(each).class, chosen: isChosen }, style: { ...colour(each).style, left: `${across(x)}%`, top: `${down(y)}%` },
  }, each.sign);
  const plot = drawing('div.plot', title,
    ticksBetween(low, high, 5).map((y) => el('div.gridline', { style: { top: `${down(y)}%` } }, el('span', `${Math.round(100 * y)}%`))),
    xTicks.map(([x, label]) => el('span.x-tick', { style: { left: `${across(x)}%` } }, label)),
    divider && el('div.divider', { style: { left: `${across(divider.x)}%` } }, el('span', divider.before), el('span', divider.after)),
    stretched(100, 100, series.map((each) => curve(each, each.points.map(({ x, y }, i) => `${i ? 'L' : 'M'}${across(x)} ${down(y)}`).join('')))),
    series.map((each) => each.points.map((point) => marker(each, point))));
  const keys = series.map((each) => el('li',
    el('span.curve-key', { 'aria-hidden': true }, stretched(1, 2, curve(each, 'M0 1H1')), el('span.point', colour(each), each.sign)), each.name));
  const hasChoice = series.some(({ points }) => points.some(({ isChosen }) => isChosen));
  return el('figure.card.line-chart', el('figcaption', title), plot, el('p.x-title', xTitle),
    el('ul.legend', keys, hasChoice && el('li', el('span.curve-key', el('span.point.chosen')), 'recommended')));
}
