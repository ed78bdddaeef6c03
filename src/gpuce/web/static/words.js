// Amounts in words. Each gives null for an amount that is unknown.

const known = (format) => (value) => (value == null ? null : format(value));
const decimal = (value, digits) => value.toLocaleString("en", { maximumFractionDigits: digits });

const percent = known((fraction) => `${Math.round(100 * fraction)}%`);
const amount = known((value) => decimal(value, value < 10 ? 2 : 0));
const gibibytes = known((bytes) => `${decimal(bytes / 2 ** 30, 1)} GiB`);
const energy = known((joules) => (joules < 3.6e6 ? `${amount(joules / 3600)} Wh` : `${amount(joules / 3.6e6)} kWh`));
const moment = known((time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" }));

const duration = known((seconds) => {
  const whole = Math.max(Math.round(seconds), 0);
  const part = (size, within) => Math.floor((whole % within) / size);
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${part(60, 3600)}m ${part(1, 60)}s`;
  if (whole < 86400) return `${part(3600, 86400)}h ${part(60, 3600)}m`;
  return `${part(86400, Infinity)}d ${part(3600, 86400)}h`;
});

function runTime(job) {
  const end = job.ended_at ? Date.parse(job.ended_at) : Date.now();
  return job.started_at && duration((end - Date.parse(job.started_at)) / 1000);
}

/** Such as "2 running, 1 waiting". `more` has counts to add. */
function tally(things, more = {}) {
  const counts = { ...more };
  for (const { state } of things) counts[state] = (counts[state] ?? 0) + 1;
  return Object.entries(counts).map(([state, count]) => `${decimal(count, 0)} ${state}`).join(", ");
}
