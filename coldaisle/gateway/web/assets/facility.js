// The plant room, and the feeds with what the loss of each would mean.

import { folded, h, mark, tile } from "./dom.js";
import { overruled } from "./panels.js";
import { celsius, figure, number, percent, power, sentence } from "./words.js";

const FEEDS_SHOWN = 6;
const VERDICTS = { carried: ["ok", "Carried"], met: ["ok", "Met"], not_met: ["critical", "Not met"] };
const LEVERS = { chilled_setpoint: "Chilled water", condenser_setpoint: "Condenser water", pressure_setpoint: "Pressure" };

export function plant({ plant: room, status }) {
  if (!room) return null;
  const economiser = room.economising === null ? "" : `economiser ${room.economising ? "on" : "off"}`;
  const parts = [["chillers", room.chillers_w], ["towers", room.towers_w], ["pumps", room.pumps_w]].filter(([, watts]) => watts !== null);
  const valve = room.most_open_valve === null ? "unknown" : room.most_open_valve > 0.99 ? "warning" : "ok";
  return [
    h("h2", "Plant room"),
    h("p.alarm", room.unread && "Handed back: a reading is not trusted. ", !room.permitted && "The BMS does not permit control."),
    h("div.figures",
      tile("Chilled water", celsius(room.chilled_c), room.return_c !== null && `back at ${celsius(room.return_c)}`),
      room.condenser_c !== null && tile("Condenser water", celsius(room.condenser_c), `wet bulb ${celsius(room.wet_bulb_c)}`),
      tile("Most open valve", percent(room.most_open_valve), `aim under ${percent(room.valve_limit)}`, valve),
      room.chillers > 0 && tile("Chillers running", `${number(room.chillers_running)} of ${room.chillers}`, economiser),
      parts.length > 0 && tile("Plant power", power(parts.reduce((sum, [, watts]) => sum + watts, 0)),
        parts.map(([name, watts]) => `${name} ${power(watts)}`).join(", "))),
    h("ul.reasons", room.actuators.map((lever) => h("li", h("b", LEVERS[lever.lever]),
      h("span", `${figure(lever.value, lever.unit_symbol, 1)}, ${lever.holder}. `,
        lever.reason && h("span.quiet", `${status.mode === "active" ? "" : "It would choose: "}${sentence(lever.reason)}`),
        !lever.interlock.startsWith("left as it is") && overruled(lever))))),
  ];
}

const level = (feed) => (feed.lost || feed.modules_lost ? "critical" : feed.silent ? "unknown" : "ok");
const rank = (feed) => (level(feed) !== "ok" ? 0 : feed.if_lost.some((each) => each.verdict === "not_met") ? 1 : 2);

function ifLost(failure, isActive) {
  const unguarded = failure.verdict === "met" && !isActive;
  const [sign, word] = unguarded ? ["warning", "Not met in this mode"] : VERDICTS[failure.verdict];
  return h("div", mark(sign), " ", h("b", `${failure.key.endsWith(".modules") ? "A module: " : ""}${word}: `), failure.text);
}

export function feeds({ feeds: all, status }) {
  if (!all.length) return null;
  const writes = status.active && !status.holds.some((hold) => hold.everything);
  const now = (feed) => (feed.lost ? "Lost. " : feed.modules_lost ? `${feed.modules_lost} of its modules lost. ` : feed.silent ? "Unread. " : "");
  const list = (part) => h("ul.reasons", part.map((feed) => h("li", h("b", mark(level(feed)), " ", h("bdi", feed.name)),
    h("span", now(feed), feed.limit_w > 0 && `${power(feed.power_w)} of ${power(feed.limit_w)}, by estimate.`,
      feed.if_lost.map((failure) => ifLost(failure, writes))))));
  return [h("h2", "Feeds, and what if one fails"),
    h("p.alarm", all.some((feed) => level(feed) === "critical") && "One has failed. A second failure may not be met."),
    folded(all.toSorted((a, b) => rank(a) - rank(b)), FEEDS_SHOWN, list)];
}
