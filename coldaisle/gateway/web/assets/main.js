// Follows the gateway step by step, and notices when it cannot.

import { get, Refusal, Silence } from "./api.js";
import { showBanner } from "./banner.js";
import { budgets, isLoop, pools, section, zones } from "./cards.js";
import { demoToken, showDemo, switchFailure } from "./demo.js";
import { showDetail } from "./detail.js";
import { addressOf, byId, show } from "./dom.js";
import * as facility from "./facility.js";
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
  for (const name of ["plant", "feeds"]) show(byId(name), facility[name](live));
  byId("hall").parentElement.hidden = !live.map.margin_k.length;
  showMap(live.map);
  for (const [id, kind, items] of [
    ["zones", zones, live.zones.filter((zone) => !isLoop(zone))], ["loops", zones, live.zones.filter(isLoop)],
    ["budgets", budgets, live.budgets], ["pools", pools, live.pools],
  ]) show(byId(id), await section(kind, items, live.status));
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
  if (error instanceof Silence) return error.message;
  reportError(error);
  return `This page has failed, and may need reloading: ${error}`;
}

async function follow() {
  for (;;) {
    await update().catch((error) => {
      fault = explain(error);
      tick();
    });
    await pause(document.hidden ? HIDDEN_MS : fault ? RETRY_MS : PAUSE_MS);
  }
}

/** After an order, without waiting for a step. A failure is `follow`'s to show. */
const refresh = () => get("status").then(hear).then(() => showDemo(status)).catch(explain);

document.addEventListener("click", ({ target }) => {
  const { action, subject, failure } = target.closest("[data-action]")?.dataset ?? {};
  if (action === "close") target.closest("dialog").close();
  else if (action === "fail") switchFailure(failure).then(refresh, explain);
  else if (action) askOrder(action, status, subject, demoToken());
});
byId("find").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = addressOf(event.target.elements.subject.value.trim());
});
addEventListener("hashchange", () => live?.status.step && showDetail(live));
takeOrders(refresh);
setInterval(() => document.hidden || tick(), 1000);
follow();
