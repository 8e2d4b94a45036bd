// The live tail: rows that were written since the last poll appear at the top.

import { poll } from "./console.js";

const MAX_ROWS = 200;
const log = document.querySelector("[data-tail]");
const table = log?.querySelector("table");
const state = document.getElementById("tail-state");

function showStatus(text) {
  state.hidden = !text;
  state.textContent = text ?? "";
}

function handle({ html = "", error }) {
  const template = document.createElement("template");
  template.innerHTML = html;
  const update = template.content.querySelector("table");
  if (!update) return showStatus(error ?? "The server gave no rows. Trying again.");
  const skips = "skips" in update.dataset;
  const body = table.tBodies[0];
  showStatus(skips ? "Too many rows came in to follow, so some were skipped." : null);
  if (skips) body.replaceChildren();
  const rows = [...update.tBodies[0].rows].filter((row) => !document.getElementById(row.id));
  for (const row of rows) row.classList.add("fresh");
  body.prepend(...rows);
  while (body.rows.length > MAX_ROWS) body.lastElementChild.remove();
  table.dataset.lastId = update.dataset.lastId;
  table.hidden = !body.rows.length;
  if (rows.length) log.querySelector(".empty")?.remove();
}

if (log) poll(() => `${log.dataset.tail}&after_id=${table.dataset.lastId}`, handle);
