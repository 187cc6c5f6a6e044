// The scripts are joined in the order of their names, so nothing runs until all are read.
addEventListener('DOMContentLoaded', () => {
  // The command's --json document, with what only a page needs under `page`.
  const { page, ...result } = JSON.parse(document.getElementById('data').textContent);
  const report = { ...result, ...page };
  const pages = { run: runPage, explain: explainPage, plan: planPage, fuzz: fuzzPage, 'tune-zch': tuningPage };
  const main = el('main', pages[report.command](report));
  document.getElementById('plain').replaceWith(topBar(report.command, main), main);
  listenForTips();
});
