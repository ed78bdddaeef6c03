// GPU-hours held, used and wasted.

const GROUPINGS = { user: "User", vo: "VO", model: "Model", target: "Target", day: "Day", month: "Month" };
const PERIODS = { month: "This month", year: "This year", all: "All time" };

async function usageView(query) {
  const by = Object.hasOwn(GROUPINGS, query.by) ? query.by : "user";
  const period = Object.hasOwn(PERIODS, query.period) ? query.period : "month";
  const today = new Date().toISOString();
  const span = { month: { month: today.slice(0, 7) }, year: { since: `${today.slice(0, 4)}-01-01` } }[period];
  const { rows, total, warnings } = await json(`usage?${new URLSearchParams({ by, timezone: "UTC", ...span })}`);
  const columns = [
    [GROUPINGS[by], "", (row) => [row[by] ?? "none", bar(row.gpu_hours / total.gpu_hours)]],
    ["Jobs", "number", (row) => amount(row.jobs)],
    ["GPU-hours", "number", (row) => amount(row.gpu_hours)],
    ["Used", "number", (row) => amount(row.used_gpu_hours)],
    ["Wasted", "number", (row) => amount(row.wasted_gpu_hours)],
    ["Load", "number", (row) => percent(row.mean_utilization)],
    ["kWh", "number", (row) => amount(row.energy_kwh)],
  ];
  return [
    heading(
      el("h1", {}, "Usage"),
      el("span.dim", {}, "of jobs that have ended, with dates in UTC"),
      el("div.end", {}, choices("/usage", query, "period", period, PERIODS)),
    ),
    el("div", {}, notes(warnings)),
    terms("figures", {
      Jobs: amount(total.jobs),
      "GPU-hours held": amount(total.gpu_hours),
      "GPU-hours wasted": amount(total.wasted_gpu_hours),
      "Mean load": percent(total.mean_utilization),
      "Energy in kWh": amount(total.energy_kwh),
    }),
    el("section.panel", {},
      heading(el("h2", {}, "By"), choices("/usage", query, "by", by, GROUPINGS)),
      rows.length > 0 ? table(columns, rows) : el("p", {}, "Nothing ran in this period."),
    ),
  ];
}
