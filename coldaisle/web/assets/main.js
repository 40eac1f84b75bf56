// Follows the gateway step by step, and notices when it cannot.

import { get, Refusal } from "./api.js";
import { showBanner } from "./banner.js";
import { budgets, pools, section, zones } from "./cards.js";
import { demoToken, showDemo, switchFailure } from "./demo.js";
import { showDetail } from "./detail.js";
import { addressOf, byId, show } from "./dom.js";
import { setHall, showMap } from "./map.js";
import { askOrder, takeOrders } from "./orders.js";
import * as panels from "./panels.js";

const PAUSE_MS = 500, RETRY_MS = 2000, HIDDEN_MS = 5000;
let status, live, fault, layout, heard;

function tick() {
  if (!status && !fault) return;
  // One clock stops while a laptop sleeps, and the other can be set back.
  const since_ms = heard && Math.max(Date.now() - heard.date_ms, performance.now() - heard.steady_ms);
  showBanner({ status, fault, age_s: status?.age_s + since_ms / 1e3 });
}

function hear(news) {
  if (news.started_s === status?.started_s && news.now_s < status.now_s) return;
  [status, fault, heard] = [news, null, { date_ms: Date.now(), steady_ms: performance.now() }];
  tick();
}

async function showHall() {
  byId("readings").hidden = !live.status.step;
  if (!live.status.step) return;
  const wanted = `${live.status.started_s} ${live.status.layout}`;
  if (layout !== wanted) setHall(await get("hall"));
  layout = wanted;
  for (const name of ["figures", "doing", "closest", "economics", "moves", "events"]) show(byId(name), panels[name](live));
  byId("hall").parentElement.hidden = !live.map.margin_k.length;
  showMap(live.map);
  for (const kind of [zones, budgets, pools]) show(byId(kind.key), await section(kind, live[kind.key], live.status));
  await showDetail(live);
}

async function update() {
  // A browser has six connections for all its tabs, so one that is out of sight does not wait on one.
  if (document.hidden) return hear(await get("status"));
  live = await get("live", { after: fault ? "" : live?.status.steps ?? "" });
  hear(live.status);
  await Promise.all([showDemo(status), showHall()]);
}

function pause(delay_ms) {
  return new Promise((resolve) => {
    document.onvisibilitychange = resolve;
    setTimeout(resolve, delay_ms);
  });
}

function explain(error) {
  if (error instanceof Refusal) return `The gateway refuses this page: ${error.message}`;
  return error.name === "TimeoutError" ? "The gateway has stopped answering." : "The gateway cannot be reached.";
}

async function follow() {
  for (;;) {
    await update().catch((error) => {
      console.error(error);
      fault = explain(error);
      tick();
    });
    await pause(document.hidden ? HIDDEN_MS : fault ? RETRY_MS : PAUSE_MS);
  }
}

async function refresh() {
  hear(await get("status"));
  await showDemo(status);
}

document.addEventListener("click", ({ target }) => {
  const { action, trip, failure } = target.closest("[data-action]")?.dataset ?? {};
  if (action === "close") target.closest("dialog").close();
  else if (action === "fail") switchFailure(failure).then(refresh);
  else if (action) askOrder(action, status, trip, demoToken());
});
byId("find").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = addressOf(event.target.elements.subject.value.trim());
});
addEventListener("hashchange", () => live?.status.step && showDetail(live));
takeOrders(() => refresh().catch(console.error));
setInterval(() => document.hidden || tick(), 1000);
follow();
