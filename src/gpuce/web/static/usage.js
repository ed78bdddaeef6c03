// GPU-hours held, used and wasted, as `gpuce usage` reports them.

const GROUPINGS = { user: "User", vo: "VO", model: "Model", target: "Target", day: "Day", month: "Month" };
const PERIODS = { month: "This month", previous: "Last month", year: "This year", all: "All time" };
const USAGE_EVERY_MS = 60_000;

function usageView(query) {
  const by = Object.hasOwn(GROUPINGS, query.by) ? query.by : "user";
  const period = Object.hasOwn(PERIODS, query.period) ? query.period : "month";
  const asked = { by, ...spanOf(period) };
  const found = feed(withQuery("usage", asked), { slow: true, every: USAGE_EVERY_MS });
  const { rows, total, warnings } = found.value ?? {};
  const overall = total && usageCells(total, total);
  const columns = [
    { title: GROUPINGS[by], cell: (row) => [row[by] ?? "not given", bar(row.gpu_hours / total.gpu_hours)] },
    ...Object.entries(USAGE_TITLES).map(([key, title]) => ({ title, kind: "number", cell: (row) => usageCells(row, total)[key] ?? "-" })),
  ];
  const command = ["gpuce usage", ...Object.entries(asked).map(([name, value]) => `${flagOf(name)} ${value}`)].join(" ");
  return [
    heading(
      el("h1", {}, me.pretend ? "Usage of pretend GPUs" : "Usage"),
      el("div.end", {}, choices("Period", "period", period, PERIODS)),
    ),
    el("p.dim.lead", {}, `Of jobs that have ended, with dates in the site's zone, ${zoneName()}. The same as `, el("code", {}, command), "."),
    notes(warnings),
    total && terms("figures", {
      Jobs: overall.jobs,
      "GPU-hours held": overall.gpu_hours,
      Used: overall.used_gpu_hours,
      Wasted: overall.wasted_gpu_hours,
      Unmeasured: overall.unmeasured_gpu_hours,
      "Energy in kWh": overall.energy_kwh,
    }),
    panel("report", ["By", choices("By", "by", by, GROUPINGS)],
      !rows ? pending(found) : rows.length ? table(columns, rows) : el("p", {}, "Nothing ran in this period."),
    ),
    el("p.dim", {}, "Used is the time held, weighted by the GPU's load, and wasted is the rest of the measured time. Unmeasured time had no readings."),
  ];
}

/** By the site's calendar, which may be a day ahead of the browser's or behind it. */
function spanOf(period) {
  const [year, month] = me.now.split("-").map(Number);
  const monthName = (number) => new Date(Date.UTC(year, number - 1)).toISOString().slice(0, 7);
  return { month: { month: monthName(month) }, previous: { month: monthName(month - 1) }, year: { since: `${year}-01-01` } }[period];
}

function zoneName() {
  const offset = `UTC${me.now.slice(-6)}`;
  return me.timezone === "UTC" ? "UTC" : /^[A-Z]/.test(me.timezone) ? `${me.timezone} (${offset})` : offset;
}

/** As in accounting/tables.py, the total sets the decimals. */
function usageCells(row, total) {
  const like = (whole) => known((value) => fixed(value, whole >= 10_000 ? 0 : whole >= 100 ? 1 : whole >= 1 ? 2 : 4));
  const formats = { jobs: decimal, mean_utilization: percent, energy_kwh: like(total.energy_kwh) };
  return Object.fromEntries(Object.keys(USAGE_TITLES).map((key) => [key, (formats[key] ?? like(total.gpu_hours))(row[key])]));
}
