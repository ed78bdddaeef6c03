// The form for a new job.

/** It names the upload and the submission. It lasts until the form changes, so trying again makes no second job. */
let submissionKey = null;

async function submitJob(form) {
  submissionKey ??= crypto.getRandomValues(new BigUint64Array(2)).join("-");
  const key = submissionKey;
  const { command, inputs, outputs, ...fields } = Object.fromEntries(new FormData(form));
  const files = [...form.elements.inputs.files];
  for (const file of files) {
    await request(`uploads/${key}/${encodeURIComponent(file.name)}?executable=true`, { method: "PUT", body: file });
  }
  const given = Object.entries(fields).map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
  const patterns = outputs.split(",").map((pattern) => pattern.trim()).filter(Boolean);
  const job = {
    command: ["sh", "-c", command],
    options: { name: command.trim().split(/\s/)[0], ...Object.fromEntries(given), key },
    upload: key,
    sandbox: { inputs: files.map(({ name }) => [name, name]), outputs: patterns.map((pattern) => [pattern, null]) },
  };
  const headers = { "Content-Type": "application/json" };
  const { id } = await json("jobs", { method: "POST", headers, body: JSON.stringify(job) });
  submissionKey = null;
  return id;
}
