// The page of `tune-zch`.

const REMAPPERS = {
  hash: { name: 'plain hashing', sign: '■', dash: '2 4', hue: HUES[6] },
  mch: { name: 'best MCH', sign: '●', hue: HUES[0] },
  mpzch: { name: 'best MPZCH', sign: '▲', dash: '8 4', hue: HUES[1] },
};

const choiceOf = (feature) => feature.candidates[feature.recommended];
const boundAt = (feature, rows) => feature.best_possible.find((size) => size.num_embeddings === rows);
const confirmation = ({ confirmed }) => (confirmed === null ? '– no later ids' : confirmed ? '✓ confirmed' : '! not confirmed');

/** The recommended trial for its kind and size, and elsewhere the best in the earlier steps. */
function leaderOf(feature, kind, rows) {
  const rivals = feature.candidates.filter((trial) => trial.kind === kind && trial.num_embeddings === rows);
  const best = greatest(rivals.map((trial) => trial.earlier_hit_rate));
  return rivals.includes(choiceOf(feature)) ? choiceOf(feature) : rivals.find((trial) => trial.earlier_hit_rate === best);
}

function sizeChart(feature) {
  const sizes = feature.best_possible.map((size) => size.num_embeddings);
  const point = (name, trial) => ({
    x: Math.log2(trial.num_embeddings), y: trial.hit_rate, isChosen: trial === choiceOf(feature),
    tip: () => [name, `${counted(trial.num_embeddings, 'row')}: ${percent(trial.hit_rate)} hit`, trial.memory_bytes && bytes(trial.memory_bytes)],
  });
  const series = Object.entries(REMAPPERS).map(([kind, style]) => ({
    ...style, points: sizes.map((rows) => leaderOf(feature, kind, rows)).filter(Boolean).map((trial) => point(trial.settings, trial)),
  }));
  const bound = { name: 'best possible', sign: '◇', dash: '1 3', points: feature.best_possible.map((size) => point('best possible', size)) };
  return lineChart({
    title: 'Hit rate by size', series: [bound, ...series], xTitle: 'rows of the table, on a log scale',
    xRange: [sizes[0], sizes.at(-1)].map(Math.log2), xTicks: sizes.map((rows) => [Math.log2(rows), rows < 1e4 ? commas(rows) : brief(rows)]),
  });
}

function timeChart(feature, report) {
  const rows = choiceOf(feature).num_embeddings;
  const series = Object.entries(REMAPPERS).flatMap(([kind, style]) => {
    const trial = leaderOf(feature, kind, rows);
    const points = (trial?.over_time ?? []).map((y, i, all) => {
      const x = ((i + 0.5) * report.steps) / all.length;
      return { x, y, tip: () => [trial.settings, `around step ${commas(Math.floor(x))}: ${percent(y)} hit`] };
    }).filter(({ y }) => y !== null);
    return points.length > 0 ? [{ ...style, points }] : [];
  });
  return series.length > 0 && lineChart({
    title: `Hit rate over time, with ${counted(rows, 'row')}`, series, xTitle: 'step', xRange: [0, report.steps],
    xTicks: ticksBetween(0, report.steps, 5).filter(Number.isInteger).map((step) => [step, brief(step)]),
    divider: report.earlier_steps < report.steps && { x: report.earlier_steps, before: 'choose', after: 'confirm' },
  });
}

function trialTable(feature) {
  const chosen = choiceOf(feature);
  const trials = feature.candidates.filter((trial) => trial.num_embeddings === chosen.num_embeddings).sort((a, b) => b.hit_rate - a.hit_rate);
  return disclosure('details.card', `All ${counted(trials.length, 'setting')} tried with ${counted(chosen.num_embeddings, 'row')}`, () =>
    dataTable(['settings', 'hits', 'in the later steps>', 'collisions>', 'memory>'], trials, (trial) => [
      trial === chosen ? [el('b', trial.settings), chip('recommended')] : trial.settings,
      meter(trial.hit_rate, 1, percent(trial.hit_rate), REMAPPERS[trial.kind].hue),
      percent(trial.later_hit_rate), percent(trial.collision_rate), bytes(trial.memory_bytes),
    ]));
}

function featureDetails(feature, report) {
  return [
    el('p.lead', el('b', feature.feature), ` has ${counted(feature.ids, 'id')}, ${commas(feature.distinct_ids)} of them distinct. `,
      `With a row for each, ${percent(feature.unlimited_hit_rate)} would hit.`),
    el('div.columns', feature.best_possible.length > 1 && sizeChart(feature), timeChart(feature, report)),
    trialTable(feature),
    copyable(`For TorchRec${choiceOf(feature).kind === 'hash' ? ', a plain table of id % rows will do. Its best MCH' : ''}, where ${percent(feature.torchrec.hit_rate)} hit`,
      feature.torchrec.python),
  ];
}

function tuningVerdict(report, foremost) {
  const chosen = choiceOf(foremost);
  const rows = chosen.num_embeddings;
  return verdictBanner({
    status: foremost.confirmed === false ? 'caution' : 'info', word: 'ADVICE', subject: report.subject,
    headline: `For ${foremost.feature}: ${chosen.settings}, with ${counted(rows, 'row')}`,
    facts: [counted(report.samples, 'sample'), `${counted(report.steps, 'step')} of ${counted(report.world_size, 'rank')} × ${commas(report.batch_size)}`,
      report.sorted_by && `sorted by ${report.sorted_by}`, confirmation(foremost)],
    figures: [
      [percent(chosen.hit_rate), 'of its ids hit'], [percent(leaderOf(foremost, 'hash', rows).hit_rate), 'with plain hashing'],
      [percent(boundAt(foremost, rows).hit_rate), 'at best, with so many rows'], [bytes(chosen.memory_bytes), 'of memory'],
    ],
  });
}

function tuningPage(report) {
  const { features } = report;
  const foremost = features.find((feature) => feature.distinct_ids === greatest(features.map((each) => each.distinct_ids)));
  const details = el('div.stack', featureDetails(foremost, report));
  const curves = section({ id: 'curves', title: 'Curves', remark: 'A hit is an id that owned its row before the step.' }, details);
  const choose = (feature) => { fill(details, featureDetails(feature, report)); jumpTo(curves); };
  const row = (feature) => {
    const { settings, num_embeddings: rows, hit_rate: rate, kind } = choiceOf(feature);
    return [button(feature.feature, () => choose(feature)), settings, commas(rows), commas(feature.distinct_ids),
      meter(rate, 1, percent(rate), REMAPPERS[kind].hue), percent(leaderOf(feature, 'hash', rows).hit_rate), confirmation(feature)];
  };
  return [
    tuningVerdict(report, foremost), curves,
    features.length > 1 && section({ id: 'features', title: 'Features', remark: 'Choose one to see its curves.' },
      el('div.card', dataTable(['feature', 'recommended', 'rows>', 'distinct ids>', 'hits', 'plain hashing>', 'on the later steps'], features, row, 'feature'))),
    warningList(report.warnings.map((warning) => ({ ...warning, where: warning.feature }))),
    dataSection(report.data_summary),
    section({ id: 'scenario', title: 'Scenario', remark: 'The recommended tables, for run and train.' }, copyable('TOML', report.scenario)),
  ];
}
