// A job's logs. Only the end of each is fetched, so a flood of output costs the page nothing.

const LOG_BYTES = 64 << 10;
const STREAMS = { stdout: "Output", stderr: "Errors" };

const logPane = (id, label, text, kind = "log") =>
  el(`pre.${kind}`, { id, tabindex: 0, role: "region", "aria-label": label, onscroll: render }, text);

const lastLines = (id, text) => (text ? logPane(id, "Last lines", text, "log.tail") : null);

/** Whether someone has scrolled back in it, or has selected some of it. */
function isBeingRead(pane) {
  const selection = getSelection();
  return pane.scrollHeight - pane.scrollTop > pane.clientHeight + 8 || (!selection.isCollapsed && pane.contains(selection.anchorNode));
}

/** Calls `change`, and then shows the end of each log that nobody is reading. */
function followingLogs(change) {
  const panes = () => [...document.querySelectorAll(".log")];
  const read = panes().filter(isBeingRead);
  change();
  for (const pane of panes()) if (!read.includes(pane)) pane.scrollTop = pane.scrollHeight;
}

function logPanel(job, stream) {
  const path = `jobs/${job.id}/logs/${stream}`, title = STREAMS[stream];
  const load = (signal) => request(`${path}?offset=${-LOG_BYTES}`, readLog, { signal });
  const log = feed(path, { load, slow: true, every: job.state === "running" ? LIVE_MS : Infinity, version: `${job.state} ${job.attempts}` });
  const aside = (text) => el("span.dim", {}, text);
  if (!log.value?.text) {
    const why = log.failure?.status ? log.failure.message : !log.value ? "loading…" : job.ended_at ? "none" : "none yet";
    return stream === "stdout" && panel(`${stream}-panel`, [title, aside(why)]);
  }
  // Its first lines go as new ones come, so it can only stay put by staying as it is.
  const pane = byId(stream), text = pane && isBeingRead(pane) ? pane.textContent : log.value.text;
  const follow = () => {
    getSelection().removeAllRanges();
    pane.scrollTop = pane.scrollHeight;
    pane.focus({ preventScroll: true });
    render();
  };
  const whole = button(`download-${stream}`, "Download", () => download(path, `job-${job.id}.${stream}.txt`), "small.end");
  return panel(`${stream}-panel`, [title, log.value.isCut && aside(`the last ${size(LOG_BYTES)}`), whole],
    el("div.pane", {}, logPane(stream, title, text), text !== log.value.text && button(`follow-${stream}`, "Show new lines", follow, "primary")),
  );
}

async function readLog(response) {
  const isCut = response.headers.get("Gpuce-Offset") > 0, text = asOnTerminal(await response.text());
  return { isCut, text: isCut ? text.replace(/^.*\n(?=.)/, "") : text };
}

/** Without colour codes, and with only the last state of a progress bar. */
function asOnTerminal(text) {
  const lines = text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}
