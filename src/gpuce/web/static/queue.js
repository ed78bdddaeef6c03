// The overview: the cards, and the queue with a row for each job or sweep.

const ID_WORD = /^(sweep:\d{1,18}|\d{1,18}(-\d{1,18})?)$/;

const overview = (query) => [devicesSection(query), queuePanel(query)];

/** Ids, or else part of a name. In quotes it is always a name. */
function searchFilter(text = "") {
  const words = text.split(/[\s,]+/).filter(Boolean);
  if (words.length && words.every((word) => ID_WORD.test(word))) return { id: words };
  return { search: text.replace(/^"(.*)"$/, "$1") };
}

function queuePanel(query) {
  const filter = { ...searchFilter(query.q), state: query.state, user: query.user };
  const found = listing({ ...filter, strict: filter.id && "false", page: query.page });
  const { rows, next, counts = {} } = found.value ?? {};
  const whose = { "": "Everyone's", [me.user]: "Mine", ...(query.user && query.user !== me.user && { [query.user]: `${query.user}'s` }) };
  const addressFor = (q) => (/^sweep:\d+$/.test(q) ? `#/sweeps/${q.slice("sweep:".length)}` : changed({ q }));
  const owner = { user: query.user ?? me.user };
  const narrowed = query.q || query.state || query.user || query.page;
  const caption = `All of ${owner.user === me.user ? "yours" : `${owner.user}'s`} that are listed`;
  const states = query.state ? [query.state] : Object.keys(counts);
  return panel("rows", ["Queue", choices("Whose", "user", query.user ?? "", whose), searchBox("Name or id", query.q, addressFor)],
    stateChoices(counts, query.state),
    rows?.length > 0 && isOpenToMe(owner) && listControls(caption, found, { ...filter, ...owner }, states),
    !rows ? pending(found)
    : rows.length ? rowsTable(found, queueColumns(query, filter, rows))
    : narrowed ? el("p", {}, "No job matches. ", el("a", { href: "#/" }, "List them all."))
    : el("p", {}, "There are no jobs. ", may("create") && el("a", { href: "#/submit" }, "Submit one.")),
    pager(query.page, next),
  );
}

function queueColumns(query, filter, rows) {
  // It opens on the jobs for whose sake it is listed.
  const sweepLink = (sweep) =>
    el("a", { id: `sweep-${sweep.id}`, href: withQuery(`#/sweeps/${sweep.id}`, { state: query.state, q: filter.search }) }, sweepTitle(sweep));
  const sweepNote = (sweep) => [
    present([tally(sweep.counts), timeLeft(sweep) && `${timeLeft(sweep)} left`, !sweep.counts.running && sweep.reason]).join("; "),
    progressBar(sweep.counts),
  ];
  const userLink = ({ user }) => (user === me.user ? user : el("a", { href: changed({ user }) }, user));
  const targetsOf = ({ job, sweep }) => (job ? [job.target] : sweep.targets);
  return present([
    { title: "Job", cell: ({ job, sweep }) => (job ? jobLink(job) : sweepLink(sweep)) },
    { title: "State", cell: ({ job, sweep }) => jobBadge(job ?? sweep) },
    { title: "User", cell: ({ job, sweep }) => userLink(job ?? sweep) },
    new Set([me.default_target, ...rows.flatMap(targetsOf)]).size > 1 && { title: "Target", cell: (row) => targetsOf(row).join(", ") },
    { title: "GPUs", kind: "number", cell: ({ job, sweep }) => sweep?.gpus_running || gpusAsked((job ?? sweep).request) },
    { title: "Time", kind: "number", cell: ({ seconds }) => duration(seconds) },
    { title: "Note", kind: "long dim", cell: ({ job, sweep }) => (job ? job.reason : sweepNote(sweep)) },
  ]);
}
