// The parts that every page has: the verdict, sections, legends, tables and commands.

const SIGNS = { pass: '✓', fail: '✗', unchecked: '?', skipped: '–', info: '◆', caution: '!' };

/** `figures` are [value, caption] pairs. */
function verdictBanner({ status, word, headline, subject, facts, figures }) {
  document.title = printable(`${word}: ${subject} · shardsim`);
  return el(`header.verdict.${status}`,
    el('div.verdict-word', el('span.verdict-sign', { 'aria-hidden': true }, SIGNS[status]), word),
    el('div.verdict-text', el('h1', headline), el('p', el('code', subject), nodesOf(facts).map((fact) => el('span', fact)))),
    el('dl.figures', figures.filter(Boolean).map(([value, caption]) => el('div', el('dt', caption), el('dd', value)))));
}

/** With an id, it is listed in the bar at the top. */
function section({ id, title, remark, level = 2 }, ...children) {
  return el('section', { id }, el('div.section-head', el(`h${level}`, title), remark && el('p', remark)), children);
}

const note = (...children) => el('p.note', children);
const chip = (text) => el('span.chip', text);

/** Entries are [the swatch's classes, its meaning, its hue]. */
function legend(...entries) {
  return el('ul.legend', entries.filter(Boolean).map(([kind, meaning, hue = HUES[0]]) =>
    el('li', el(`span.swatch.${kind}`, { style: { '--hue': hue }, 'aria-hidden': true }), meaning)));
}

/** A title that ends in ">" heads a column of numbers. */
function dataTable(titles, items, cellsOf, noun = 'row') {
  const properties = titles.map((title) => ({ class: { number: title.endsWith('>') } }));
  const head = titles.map((title, i) => el('th', { scope: 'col', ...properties[i] }, title.replace(/>$/, '')));
  const body = el('tbody');
  const more = paged(body, items, 64, noun, (item) =>
    el('tr', cellsOf(item).map((cell, i) => el('td', properties[i], cell))));
  return [el('div.scroll', { tabindex: 0 }, el('table.data', el('thead', el('tr', head)), body)), more];
}

function meter(part, whole, label, hue = HUES[0]) {
  return el('span.meter', el('span.meter-track', el('span', { style: { width: share(part, whole), '--hue': hue } })), el('span', label));
}

/** How the data was read, in the terminal's words. Its first line is the title and a remark. */
function dataSection(text) {
  const [title, ...lines] = text.trimEnd().split('\n');
  return text && section({ id: 'reading', title: 'Data', remark: title.replace(/^Data +/, '') },
    el('div.card', el('pre.message', printableLines(lines.join('\n')))));
}

/** Text to paste elsewhere. Where the clipboard is closed to a page, the button selects it. */
function copyable(label, text) {
  // A line must not break at the hyphens of a flag.
  const words = () => text.split(/( +)/).map((word) => (word.startsWith('-') ? el('span.flag-word', word) : word));
  const code = el('pre', { tabindex: 0 }, text.includes('\n') ? printableLines(text) : words());
  const copy = button('Copy', async () => {
    getSelection().selectAllChildren(code);
    const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    fill(copy, isCopied ? 'Copied' : 'Selected');
    setTimeout(() => fill(copy, 'Copy'), 1500);
  }, { 'aria-live': 'polite' });
  return el('div.copyable', el('span.copyable-label', label), code, copy);
}

function warningList(warnings, { id, title, remark } = { id: 'warnings', title: 'Warnings' }) {
  const list = el('ul.warnings');
  const more = paged(list, warnings, 5, 'warning', ({ kind, message, where }) =>
    el('li', el('strong', `! ${kind}`), where && chip(where), el('p', printableLines(message))));
  return warnings.length > 0 && section({ id, title, remark }, list, more);
}

const uncheckedList = (unchecked) =>
  warningList(unchecked, { id: 'unchecked', title: 'Unchecked', remark: 'What was asked for, and has no answer.' });

const notCoveredList = (lines) => lines.length > 0 &&
  section({ id: 'not-covered', title: 'Not covered' }, el('div.card', lines.map((line) => el('p', printableLines(line)))));

function themeButton() {
  const root = document.documentElement;
  let isDark = matchMedia('(prefers-color-scheme: dark)').matches;
  const label = () => (isDark ? '☀ Light' : '☾ Dark');
  const toggle = button(label(), () => {
    isDark = !isDark;
    root.style.colorScheme = isDark ? 'dark' : 'light';
    fill(toggle, label());
  }, { id: 'theme' });
  return toggle;
}

function topBar(command, main) {
  const links = [...main.querySelectorAll('section[id]')].map((each) =>
    el('a', { href: `#${each.id}` }, each.querySelector('h2').textContent));
  return el('nav.top', { 'aria-label': 'Sections' }, el('span.brand', el('strong', 'shardsim'), ` ${command}`), el('div.links', links), themeButton());
}
