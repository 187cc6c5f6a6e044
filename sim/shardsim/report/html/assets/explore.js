// Tips, for the pointer and the keyboard alike. A drawing is one stop for Tab, and arrows move in it.

const tips = new WeakMap();

/** `describe` returns the lines, of which the first is a title. */
function setTip(node, describe) {
  tips.set(node, describe);
  node.classList.add('tipped');
}

const tipLinesOf = (node) => nodesOf(tips.get(node)());

function showTip(node, x, y) {
  const tip = document.getElementById('tip');
  tip.hidden = !node;
  if (!node) return;
  fill(tip, tipLinesOf(node).map((line) => el('div', line)));
  const { offsetWidth: width, offsetHeight: height } = tip;
  tip.style.left = `${Math.max(4, Math.min(x + 12, document.documentElement.clientWidth - width - 4))}px`;
  tip.style.top = `${y + 16 + height > innerHeight ? y - height - 24 : y + 16}px`;
}

function showFocusedTip() {
  const node = document.activeElement;
  const box = node.getBoundingClientRect();
  const hasTip = tips.has(node) && node.matches(':focus-visible');
  showTip(hasTip ? node : null, Math.max(box.left, 0), box.bottom - 8);
}

/** The nearest item above or below. */
function verticalNeighbour(items, from, sign) {
  const origin = from.getBoundingClientRect();
  const scored = items.map((item) => {
    const box = item.getBoundingClientRect();
    const rise = sign * (box.top + box.bottom - origin.top - origin.bottom);
    return { item, score: rise > 8 ? rise * 1e4 + Math.abs(box.left - origin.left) : Infinity };
  });
  const best = least(scored.map(({ score }) => score));
  return best === Infinity ? from : scored.find(({ score }) => score === best).item;
}

function moveInDrawing(event) {
  const items = [...event.currentTarget.querySelectorAll('.tipped')];
  const at = items.indexOf(event.target);
  if (at >= 0 && event.key === 'Enter' && !event.target.matches('button')) return event.target.click();
  const move = {
    ArrowRight: () => items[at + 1],
    ArrowLeft: () => items[at - 1],
    ArrowDown: () => verticalNeighbour(items, event.target, 1),
    ArrowUp: () => verticalNeighbour(items, event.target, -1),
    Home: () => items[0],
    End: () => items.at(-1),
  }[event.key];
  if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const next = at < 0 ? (items.find((item) => item.matches('.marked')) ?? items[0]) : move();
  if (!next) return;
  next.tabIndex = -1;
  next.setAttribute('aria-label', tipLinesOf(next).join('. '));
  if (next.matches('div, span')) next.setAttribute('role', 'img');
  next.focus();
}

function drawing(selector, label, ...children) {
  const hint = `${label}. The arrow keys move through it.`;
  return el(selector, { tabindex: 0, role: 'group', 'aria-label': hint, onkeydown: moveInDrawing }, children);
}

function listenForTips() {
  document.body.append(el('div', { id: 'tip', role: 'tooltip', hidden: '' }));
  const follow = (event) => showTip(event.target.closest?.('.tipped'), event.clientX, event.clientY);
  addEventListener('pointermove', follow);
  addEventListener('pointerdown', follow);
  addEventListener('focusin', showFocusedTip);
  addEventListener('scroll', showFocusedTip, true);
  addEventListener('keydown', (event) => event.key === 'Escape' && showTip(null));
}
