// The live tail: rows that were written since the last look come in at the top.

import { poll } from "./console.js";

const MOST_ROWS = 200;
const log = document.querySelector("[data-tail]");
const table = log?.querySelector("table");
const state = document.getElementById("tail-state");

function say(text) {
  state.hidden = !text;
  state.textContent = text ?? "";
}

function take({ html = "", error }) {
  const template = document.createElement("template");
  template.innerHTML = html;
  const news = template.content.querySelector("table");
  if (!news) return say(error ?? "The server gave no rows. Trying again.");
  const skips = "skips" in news.dataset;
  const body = table.tBodies[0];
  say(skips ? "Too many rows came in to follow, so some were skipped." : null);
  if (skips) body.replaceChildren();
  const rows = [...news.tBodies[0].rows].filter((row) => !document.getElementById(row.id));
  for (const row of rows) row.classList.add("fresh");
  body.prepend(...rows);
  while (body.rows.length > MOST_ROWS) body.lastElementChild.remove();
  table.dataset.lastId = news.dataset.lastId;
  table.hidden = !body.rows.length;
  if (rows.length) log.querySelector(".empty")?.remove();
}

if (log) poll(() => `${log.dataset.tail}&after_id=${table.dataset.lastId}`, take);
