// One sweep: how far it is, why its jobs failed, and their parameters and results.

const RESULT_COLUMNS = 20;
const GROUPS_AT_FIRST = 3;

// Each as it was last seen, with the keys of all its results so far, so that every page has the same columns.
const sweepsSeen = new Map();

function sweepView(id, query) {
  const filter = { id: `sweep:${id}`, state: query.state, search: query.q };
  const found = listing({ ...filter, sort: query.sort, page: query.page });
  if (found.failure?.status === 404) sweepsSeen.delete(id);
  if (found.value?.sweep) {
    const keys = found.value.rows.flatMap(({ job }) => [...flattened(job.result).keys()]);
    sweepsSeen.set(id, { ...found.value.sweep, results: [...new Set([...(sweepsSeen.get(id)?.results ?? []), ...keys])] });
  }
  const sweep = sweepsSeen.get(id);
  if (!sweep) {
    const single = found.value && el("p", {}, "This is no sweep. ", el("a", { href: `#/jobs/${id}` }, `Open job ${id}.`));
    return [heading(el("h1", {}, `Sweep ${id}`)), single ?? pending(found)];
  }
  const { rows, next } = found.value ?? {};
  const states = query.state ? [query.state] : Object.keys(sweep.counts);
  return [
    heading(el("h1", {}, `Sweep ${jobTitle(sweep)}`), jobBadge(sweep), el("span.dim", {}, `${sweep.user}, on ${sweep.targets.join(", ")}`)),
    progressBar(sweep.counts),
    notes(sweep.reason && `Why its next job waits: ${sweep.reason}`),
    terms("figures", {
      Jobs: decimal(sweep.count),
      "GPUs for each": gpusAsked(sweep.request),
      "Run time": runTime(sweep),
      "Time left": timeLeft(sweep),
    }),
    isOpenToMe(sweep) && failuresPanel(sweep, query),
    panel("rows", ["Jobs", stateChoices(sweep.counts, query.state), (query.q || sweep.name.includes("{")) && searchBox("Name", query.q)],
      rows?.length > 0 && isOpenToMe(sweep) && listControls("All that are listed", found, { ...filter, user: sweep.user }, states),
      !rows ? [pending(found), found.failure?.status === 400 && el("a", { href: `#/sweeps/${id}` }, "List them all.")]
      : rows.length ? el("div.sortable", {}, rowsTable(found, sweepColumns(sweep, rows, query.sort)))
      : el("p", {}, "No job matches."),
      sweep.results.length > RESULT_COLUMNS && el("p.dim", {}, `A job's page has all ${sweep.results.length} keys of its result.`),
      pager(query.page, next),
    ),
  ];
}

function sweepColumns(sweep, rows, sort) {
  const sortable = (key, kind, cell) => {
    const order = sort === key ? "ascending" : sort === `-${key}` ? "descending" : null;
    const href = changed({ sort: order === "ascending" ? `-${key}` : key });
    return { title: key, kind, cell, order, head: el("a", { id: `sort-${key}`, href, title: `Sort the whole sweep by ${key}` }, key) };
  };
  const results = new Map(rows.map(({ job }) => [job, flattened(job.result)]));
  const resultColumn = (key) =>
    sortable(sweep.params.includes(key) || key.startsWith("-") ? `result.${key}` : key, "number result", ({ job }) => briefResult(results.get(job).get(key)));
  // Its jobs differ in these, unless they are shell lines or have names of their own.
  const label = (job) => (sweep.params.length && job.name === sweep.name ? job.id : jobTitle(job));
  return present([
    { title: "Job", head: sort && el("a", { id: "unsorted", href: changed({ sort: null }) }, "Job"), cell: ({ job }) => jobLink(job, label(job)) },
    { title: "State", cell: ({ job }) => jobBadge(job) },
    sweep.targets.length > 1 && { title: "Target", cell: ({ job }) => job.target },
    sweep.params.map((name) => sortable(name, "value", ({ job }) => briefResult(job.params[name]))),
    sweep.results.slice(0, RESULT_COLUMNS).map(resultColumn),
    { title: "Time", kind: "number", cell: ({ seconds }) => duration(seconds) },
    rows.some(({ job }) => job.reason) && { title: "Note", kind: "long dim", cell: ({ job }) => job.reason },
  ]);
}

function failuresPanel({ id, counts, ended_at: end }, query) {
  const count = (counts.failed ?? 0) + (counts.lost ?? 0);
  if (!count) return null;
  // It reads logs, so it is seldom asked unless there are other failures to explain.
  const found = feed(withQuery("why", { id: `sweep:${id}` }), { slow: true, every: end ? Infinity : EXPLAIN_EVERY_MS, version: `${count} ${end}` });
  const groups = found.value?.failures.filter(({ state }) => state !== "cancelled") ?? [];
  const shown = query.failures === "all" ? groups : groups.slice(0, GROUPS_AT_FIRST);
  const { failed = 0, lost = 0 } = found.value?.ungrouped ?? {};
  const summary = groups.length > 0 && `${counted(count, "job")}, in ${counted(groups.length, "way")}`;
  return panel("failures", ["Why they failed", el("span.dim", {}, summary)],
    found.value ? shown.map(failureGroup) : pending(found, "Reading their logs…"),
    shown.length < groups.length && el("a", { href: changed({ failures: "all", page: query.page }) }, `Show ${decimal(groups.length - shown.length)} more`),
    failed + lost > 0 && el("p.dim", {}, `These groups leave out ${counted(failed + lost, "more job")}.`),
  );
}

function failureGroup({ count, ids, job, reason, cause, log_tail: tail, params, details, advice }) {
  const sharing = params.map(({ name, values, more }) => `${name}=${values.join(",")}${more ? ",…" : ""}`);
  const retry = (name, label) => button(`${name}-${job}`, label, () => confirmControl(CONTROLS[name], ids));
  return el("article.failure", { id: `failure-${job}` },
    el("h3", {}, badge("failed", counted(count, "job")), " ", cause ?? reason),
    el("p.dim", {}, present([`${count > 1 ? "Jobs" : "Job"} ${firstOf(ids, 8)}`, sharing, cause && reason]).join(" · ")),
    lastLines(`tail-${job}`, tail),
    detailedNote(advice?.text, details),
    el("div.actions", {},
      advice && remedy(`remedy-${job}`, advice, ids),
      may("modify") && [retry("retry", "Retry"), retry("revise", "Change and retry")],
      el("a", { id: `example-${job}`, href: `#/jobs/${job}` }, `Open job ${job}`)),
  );
}
