// Amounts in words. Each gives null for an amount that is unknown.

const known = (format) => (value) => (value == null ? null : format(value));
const decimal = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

/** Rounded as Python does it, from the number's exact digits, so that the page and the commands agree. */
function fixed(value, digits) {
  const rule = { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode: "halfEven" };
  return new Intl.NumberFormat("en", rule).format(value.toFixed(40));
}

const percent = known((fraction) => `${fixed(100 * fraction, 0)}%`);
const counted = (count, thing) => `${decimal(count)} ${thing}${count === 1 ? "" : "s"}`;
const energy = known((joules) => (joules < 3.6e6 ? `${decimal(joules / 3600, 2)} Wh` : `${decimal(joules / 3.6e6, 2)} kWh`));
const moment = known((time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" }));
const either = (words) => new Intl.ListFormat("en-GB", { type: "disjunction" }).format(words);
const flagOf = (option) => `--${option.replaceAll("_", "-")}`;
const firstOf = (words, most) => words.slice(0, most).join(", ") + (words.length > most ? ", …" : "");

const size = known((bytes) => {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${decimal(bytes / 1024 ** power, 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

const duration = known((seconds) => {
  const whole = Math.max(Math.round(seconds), 0);
  const part = (size, within) => Math.floor((whole % within) / size);
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${part(60, 3600)}m ${part(1, 60)}s`;
  if (whole < 86400) return `${part(3600, 86400)}h ${part(60, 3600)}m`;
  return `${part(86400, Infinity)}d ${part(3600, 86400)}h`;
});

/** Of a job, an attempt or a sweep. */
function runTime({ started_at: start, ended_at: end }) {
  return start && duration(((end ? Date.parse(end) : siteTime()) - Date.parse(start)) / 1000);
}

/** Such as "2 running, 1 waiting". */
const tally = (counts) => Object.entries(counts).map(([state, count]) => `${decimal(count)} ${state}`).join(", ");

const gpusAsked = ({ gpus, nodes }) => (nodes > 1 ? `${gpus} × ${nodes} nodes` : `${gpus}`);
const jobTitle = (job) => `${job.id} ${job.name}`.trim();
const sweepTitle = (sweep) => `sweep:${sweep.id} ${sweep.name}`.trim();

/** As in model/ordering.py, {"val": {"acc": 1}} has the key val.acc. */
function flattened(result, prefix = "", depth = 1) {
  const opens = (value) => value instanceof Object && !Array.isArray(value) && Object.keys(value).length > 0 && depth < 4;
  return new Map(Object.entries(result ?? {}).flatMap(([key, value]) =>
    opens(value) ? [...flattened(value, `${prefix}${key}.`, depth + 1)] : [[prefix + key, value]],
  ));
}

/** A value of a job's result, which may be any JSON. */
const resultText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** The same for a table, where a long number or text would crowd out the rest. */
const briefResult = known((value) => {
  if (typeof value === "number" && !Number.isInteger(value)) return `${Number(value.toPrecision(6))}`;
  const text = resultText(value);
  return text.length > 40 ? `${text.slice(0, 39)}…` : text;
});
