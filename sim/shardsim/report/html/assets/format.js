// Numbers and lists in words.

const commas = (count) => BigInt(count).toLocaleString('en-US');
const counted = (count, noun) => `${commas(count)} ${noun}${Number(count) === 1 ? '' : 's'}`;
const percent = (rate) => (rate === null ? '–' : `${(100 * rate).toFixed(2)}%`);
const shape = ([rows, columns]) => `${commas(rows)} × ${commas(columns)}`;
const brief = (count) =>
  Number(count).toLocaleString('en-US', { notation: 'compact', maximumSignificantDigits: 3 });
const sum = (values) => values.reduce((total, value) => total + value, 0);
const greatest = (values) => values.reduce((most, value) => (value > most ? value : most), values[0]);
const least = (values) => values.reduce((lowest, value) => (value < lowest ? value : lowest), values[0]);
const distinct = (values) => [...new Set(values)];

function bytes(count) {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB'];
  const power = count < 1024 ? 0 : Math.floor(Math.log2(count) / 10);
  return `${(count / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${units[power]}`;
}

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toFixed(1)} ms` : `${(seconds * 1e6).toFixed(1)} µs`;
}

/** "0–3, 7", cut short after a few runs. */
function ranges(values, most = 8) {
  const runs = [];
  for (const value of distinct(values).sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === value - 1) runs.at(-1)[1] = value;
    else runs.push([value, value]);
  }
  const words = runs.map(([a, b]) => (a === b ? `${a}` : `${a}${b > a + 1 ? '–' : ', '}${b}`));
  return (words.length > most ? [...words.slice(0, most - 1), '…', words.at(-1)] : words).join(', ');
}

const ranksNamed = (ranks) => `${distinct(ranks).length === 1 ? 'rank' : 'ranks'} ${ranges(ranks)}`;
const onWorlds = (sizes) => `on ${ranges(sizes)} ${ranges(sizes) === '1' ? 'rank' : 'ranks'}`;

/** A half-open range by its first and last member: "rows 4–7". */
function stretchOf(noun, [begin, end]) {
  const last = BigInt(end) - 1n;
  return last === BigInt(begin) ? `${noun} ${commas(begin)}` : `${noun}s ${commas(begin)}–${commas(last)}`;
}

/** Round numbers from `low` to `high`, about `count` of them. */
function ticksBetween(low, high, count) {
  const rough = (high - low) / count || 1;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const stride = [1, 2, 5, 10].find((factor) => factor * decade >= rough) * decade;
  const ticks = [];
  for (let i = Math.ceil(low / stride); i * stride <= high + stride / 1e6; i++) ticks.push(i * stride);
  return ticks;
}
