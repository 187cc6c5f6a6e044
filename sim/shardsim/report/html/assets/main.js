// The scripts are joined in the order of their names, so nothing runs until all are read.
addEventListener('DOMContentLoaded', () => {
  const report = JSON.parse(document.getElementById('data').textContent);
  const pages = { run: runPage, plan: planPage, fuzz: fuzzPage, 'tune-zch': tuningPage };
  const main = el('main', pages[report.command](report));
  document.getElementById('plain').replaceWith(topBar(report.command, main), main);
  listenForTips();
});
