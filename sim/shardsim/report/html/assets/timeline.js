// Streams and collectives in the simulator's virtual time.

const SPAN_KINDS = ['work', 'collective', 'wait'];
const SPAN_STATES = ['done', 'stuck', 'enqueued'];
const COLLECTIVE_CHECKS = ['no-deadlock', 'rank-error', 'collective-match'];
const RANKS_AT_FIRST = 4;
const MOST_ZOOM = 256;

function spansOf(timeline) {
  timeline.unpacked ??= timeline.spans.map(([kind, rank, lane, stream, label, step, begin, end, state, blamed, received, awaited]) => ({
    kind: SPAN_KINDS[kind], rank, lane, stream: timeline.names[stream], label: timeline.names[label],
    step, begin, end, state: SPAN_STATES[state], isBlamed: blamed === 1, received, awaited,
  }));
  return timeline.unpacked;
}

const blamedSpans = (world) => (world.timeline ? spansOf(world.timeline).filter((span) => span.isBlamed) : []);
const inStep = (step) => (step >= 0 ? ` of step ${step}` : '');

/** Any failure leaves collectives open, so only those count that a finding about collectives names. */
function stallsOf(world) {
  const finding = world.findings.find(({ check }) => COLLECTIVE_CHECKS.includes(check));
  // The ranks of a script that raises are left in calls that have nothing to do with it.
  if (finding?.check === 'rank-error' && 'output' in world) return [];
  if (!finding || !world.timeline || blamedSpans(world).length > 0) return [];
  const isNamed = (label) => finding.where.length > 0 || finding.message.includes(`"${label}"`);
  return world.timeline.stalls.filter(({ label }) => isNamed(label)).map((stall) => ({
    ...stall, covers: (label) => label === stall.label || ((finding.check === 'collective-match' || finding.where.length > 0) && isNamed(label)),
  }));
}

const stallOf = (span, stalls) =>
  span.state === 'stuck' && stalls.find((stall) => stall.waiting.includes(span.rank) && stall.covers(span.label));

function spanElement(span, { place, stalls, streamNames, end }) {
  const stall = stallOf(span, stalls);
  const problem = stall && (stall.absent.length > 0 ? `waits for ${ranksNamed(stall.absent)}` : 'the members disagree');
  const tip = () => [
    `${span.label}${inStep(span.step)}`,
    `${span.kind} on rank ${span.rank}, stream "${span.stream}"`,
    `from ${duration(span.begin / 1e9)}${span.state === 'stuck' ? ', and never ended' : `, for ${duration((span.end - span.begin) / 1e9)}`}`,
    span.received > 0 && `received ${bytes(span.received)}`,
    streamNames.has(span.awaited) && `waits for stream "${streamNames.get(span.awaited)}"`,
    span.state === 'enqueued' && 'only enqueued when the run stopped',
    problem && `✗ ${problem}`,
    span.isBlamed && '✗ the finding is about this work',
  ];
  const isMarked = span.isBlamed || stall;
  return el(`div.span.${span.kind}.${span.state}`, {
    'data-step': isMarked ? '✗' : span.kind !== 'wait' && span.step >= 0 ? span.step : undefined,
    tip, class: { marked: isMarked, stepless: span.step < 0 }, style: { ...place(span.begin, stall ? end : span.end), '--hue': hueOf(span.step) },
  }, span.kind !== 'wait' && el('span', isMarked && '✗ ', span.label, problem && `: ${problem}`));
}

/** A line between two pieces of work that nothing orders. */
function raceLink(spans, lanes, { begin, end }) {
  const blamed = spans.filter((span) => span.isBlamed);
  if (blamed.length !== 2) return null;
  const [a, b] = blamed.map((span) => ({ x: ((span.begin + span.end) / 2 - begin) / (end - begin), y: lanes.indexOf(span.lane) + 0.5 }));
  const below = lanes.length + 0.3;
  return [
    stretched(1, lanes.length, svg('path.race', { d: `M${a.x} ${a.y + 0.4}V${below}H${b.x}V${b.y + 0.4}` })),
    el('span.race-label', { style: { right: share(1 - Math.max(a.x, b.x), 1) } }, 'nothing orders these two'),
  ];
}

/** For a finding that blames no one piece of work: its step, on its ranks. */
function stepBands(world, rank, spans, place) {
  if (blamedSpans(world).length > 0 || stallsOf(world).length > 0) return null;
  const steps = distinct(world.findings.filter(({ ranks }) => ranks.length === 0 || ranks.includes(rank)).map(({ step }) => step));
  return steps.map((step) => spans.filter((span) => step >= 0 && span.step === step && span.kind !== 'wait'))
    .filter((own) => own.length > 0)
    .map((own) => el('div.step-band', { style: place(least(own.map((span) => span.begin)), greatest(own.map((span) => span.end))) },
      el('span', `✗ step ${own[0].step}`)));
}

function rankLanes(world, rank, spans, view) {
  const streamNames = new Map(spans.map((span) => [span.lane, span.stream]));
  const lanes = [...streamNames.keys()].sort((a, b) => a - b);
  const missed = view.stalls.find((stall) => stall.absent.includes(rank));
  return el('div.rank-lanes', { 'data-rank': rank },
    el('div.rank-title', el('span', el('b', `rank ${rank}`), missed && el('span.absent', `✗ never reaches "${missed.label}"${inStep(missed.step)}`))),
    el('div.lane-names', lanes.map((lane) => el('div', streamNames.get(lane)))),
    el('div.lanes',
      lanes.map((lane) => el('div.lane', spans.filter((span) => span.lane === lane).map((span) => spanElement(span, { ...view, streamNames })))),
      stepBands(world, rank, spans, view.place), raceLink(spans, lanes, view)));
}

/** `during` is the stretch of time to draw, or else all of it. */
function timelineChart(world, ranks, during) {
  const stalls = stallsOf(world);
  const spans = spansOf(world.timeline).filter((span) => ranks.includes(span.rank) && (span.end > span.begin || span.isBlamed) &&
    (!during || (span.end > during[0] && span.begin < during[1])));
  const begin = during?.[0] ?? least(spans.map((span) => span.begin)) ?? 0;
  const last = during?.[1] ?? greatest(spans.map((span) => span.end)) ?? 1;
  const end = last + (stalls.length > 0 ? (last - begin) / 3 : 0);
  const place = (from, to) => ({
    left: share(Math.max(from, begin) - begin, end - begin),
    width: share(Math.min(to, end) - Math.max(from, begin), end - begin),
  });
  const ruler = el('div.ruler', { 'aria-hidden': true });
  const sheet = el('div.sheet', ruler,
    ranks.map((rank) => rankLanes(world, rank, spans.filter((span) => span.rank === rank), { begin, end, place, stalls })));
  const chart = drawing('div.timeline', 'Timeline', sheet);
  let zoom = 1;
  chart.zoomBy = (factor) => {
    const middle = (chart.scrollLeft + chart.clientWidth / 2) / (chart.scrollWidth || 1);
    zoom = Math.min(Math.max(zoom * factor, 1), MOST_ZOOM);
    sheet.style.setProperty('--zoom', zoom);
    fill(ruler, ticksBetween(begin, end - (end - begin) / (16 * zoom), 10 * zoom).map((ns) =>
      el('span', { style: { left: share(ns - begin, end - begin) } }, `${(ns / 1e3).toLocaleString('en-US')} µs`)));
    chart.scrollLeft = middle * chart.scrollWidth - chart.clientWidth / 2;
  };
  chart.zoomBy(1);
  chart.addEventListener('keydown', (event) => {
    const factor = { '+': 2, '=': 2, '-': 0.5 }[event.key];
    if (factor && !event.ctrlKey && !event.metaKey) chart.zoomBy(factor);
  });
  return chart;
}

function timelineLegend(world) {
  const spans = spansOf(world.timeline);
  const steps = distinct(spans.map((span) => span.step)).filter((step) => step >= 0).sort((a, b) => a - b);
  return legend(['span.work.stepless', 'work'], ['span.collective.stepless', 'a collective, with its step or its name'], ['waiting', 'waiting for a stream'],
    spans.some((span) => span.state === 'enqueued') && ['span.enqueued.stepless', 'only enqueued'],
    ...steps.slice(0, HUES.length).map((step) => ['span.collective', `step ${step}`, hueOf(step)]),
    world.findings.length > 0 && ['wrong', 'where a check failed']);
}

function timelinePanel(world) {
  const { timeline } = world;
  const stalls = stallsOf(world);
  const telling = [
    ...stalls.flatMap(({ absent, waiting }) => [...absent.slice(0, 1), waiting[0]]),
    ...world.findings.flatMap(({ ranks }) => ranks.slice(0, 2)),
  ];
  const kept = spansOf(timeline).map((span) => span.rank);
  const ranks = distinct([...telling.filter((rank) => kept.includes(rank) || stalls[0]?.absent[0] === rank), ...kept]);
  const holder = el('div');
  const show = (count) => fill(holder, timelineChart(world, ranks.slice(0, count).sort((a, b) => a - b)));
  const zoom = (label, name, factor) => button(label, () => holder.firstChild.zoomBy(factor), { 'aria-label': name });
  const more = button(`Show ${counted(ranks.length, 'rank')}`, () => { show(ranks.length); more.remove(); holder.firstChild.focus(); });
  show(RANKS_AT_FIRST);
  const omissions = [
    ranks.length < world.size && `The page holds ${ranks.length} of the ${counted(world.size, 'rank')}.`,
    timeline.dropped > 0 && `It leaves out ${counted(timeline.dropped, 'span')} of these ranks.`,
  ].filter(Boolean);
  return el('div.card',
    el('div.tools', zoom('−', 'Zoom out', 0.5), zoom('+', 'Zoom in', 2), zoom('Fit', 'Fit the whole timeline', 0), ranks.length > RANKS_AT_FIRST && more),
    holder, timelineLegend(world), omissions.length > 0 && note(omissions.join(' '), ' ', el('code', '--trace'), ' writes all of it, for Perfetto.'));
}
