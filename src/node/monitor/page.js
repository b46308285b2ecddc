// Names come from clients, so they enter the page only as text nodes and attribute values.
"use strict";

const HISTORY_SECONDS = 120;
const WINDOW_SECONDS = 10;
const MAX_ROWS = 200;

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((all, one) => all + one, 0);
const whole = (number) => number.toLocaleString("en-US");
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function scaled(value, units) {
  let step = 0;
  for (; value >= 999.5 && step < units.length - 1; step++) value /= 1000;
  return Number(value.toPrecision(3)) + units[step];
}
const bytes = (value) => scaled(value, [" B", " kB", " MB", " GB", " TB", " PB"]);
const byteRate = (value) => bytes(value) + "/s";
const rate = (value) => scaled(Math.round(value * 10) / 10, ["", "k", "M"]) + "/s";
const duration = (us) => (us === null ? "–" : scaled(us, [" µs", " ms", " s"]));

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}
const cell = (className, ...children) => element("td", className, ...children);
const titled = (made, title) => Object.assign(made, { title });
const nameCell = (name) => titled(cell("name", name.replaceAll("\n", "↵")), name);

function bar(...parts) {
  const pieces = parts.map(([className, share]) => {
    const piece = element("i", className);
    piece.style.width = `${100 * share}%`;
    return piece;
  });
  return cell("wide", element("div", "bar", ...pieces));
}

/** Rows that have not changed stay, and with them a selection or a tooltip. */
function fill(id, rows, otherwise) {
  const body = byId(id);
  if (!rows.length) rows = [[Object.assign(cell("dim", otherwise), { colSpan: 7 })]];
  rows.forEach((cells, index) => {
    const [row, old] = [element("tr", "", ...cells), body.children[index]];
    if (!old) body.append(row);
    else if (!old.isEqualNode(row)) old.replaceWith(row);
  });
  while (body.children.length > rows.length) body.lastChild.remove();
}

/** The samples of the last two minutes, each with the rates since the one before. */
let samples = [];

function bucketsBetween(before, after, api) {
  return (after.apis[api]?.buckets ?? []).map((count, index) => count - (before.apis[api]?.buckets[index] ?? 0));
}

function percentile(buckets, bounds, share) {
  let rank = share * sum(buckets);
  for (const [index, count] of buckets.entries()) {
    if (count > 0 && rank <= count) {
      const lower = bounds[index - 1] ?? 0;
      return lower + (((bounds[index] ?? lower) - lower) * rank) / count;
    }
    rank -= count;
  }
  return null;
}

function chart(id, fields, format, least) {
  const svg = byId(id);
  const { width, height } = svg.getBoundingClientRect();
  const shape = (tag, attributes, text = "") => {
    const made = document.createElementNS(svg.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    made.textContent = text;
    return made;
  };
  const highest = Math.max(least, ...samples.flatMap((sample) => fields.map((field) => sample.rates?.[field] ?? 0)));
  const power = 10 ** Math.floor(Math.log10(highest));
  const top = power * [1, 2, 4, 6, 8, 10].find((factor) => factor * power >= highest);
  const [left, right, bottom] = [68, width - 4, height - 20];
  const x = (age) => right - ((right - left) * age) / HISTORY_SECONDS;
  const y = (value) => bottom - ((bottom - 8) * value) / top;
  const grid = [0, 1, 2, 3, 4].flatMap((step) => {
    const level = y((top * step) / 4);
    const label = shape("text", { x: left - 8, y: level + 4 }, step ? format((top * step) / 4) : "0");
    return [shape("line", { x1: left, x2: right, y1: level, y2: level }), label];
  });
  const ages = [90, 60, 30, 0].map((age) => shape("text", { x: x(age), y: height - 3 }, age ? `−${age} s` : "now"));
  const lines = fields.map((field, index) => {
    let isJoined = false;
    const steps = samples.map((sample) => {
      const [value, command] = [sample.rates?.[field] ?? null, isJoined ? "L" : "M"];
      isJoined = value !== null;
      return isJoined ? `${command}${x(samples.at(-1).seconds - sample.seconds)} ${y(value)}h0` : "";
    });
    return shape("path", { class: index ? "second" : "first", d: steps.join("") });
  });
  svg.replaceChildren(...grid, ...ages, ...lines.reverse());
}

function showStatus(className, word, why) {
  Object.assign(byId("status"), { className: `pill ${className}`, textContent: word });
  byId("why").textContent = why;
}

function showLive(now) {
  samples = samples.filter(
    (sample) => sample.started === now.started && now.seconds - sample.seconds <= HISTORY_SECONDS,
  );
  const last = samples.at(-1) ?? now;
  const earlier = samples.find((sample) => now.seconds - sample.seconds <= WINDOW_SECONDS) ?? last;
  const elapsed = now.seconds - last.seconds;
  if (elapsed > 0) {
    const produce = bucketsBetween(last, now, "Produce");
    now.rates = { p50: percentile(produce, now.boundsUs, 0.5), p99: percentile(produce, now.boundsUs, 0.99) };
    for (const [field, format] of Object.entries({ written: byteRate, sent: byteRate, records: rate, requests: rate })) {
      now.rates[field] = (now[field] - last[field]) / elapsed;
      byId(field).textContent = format(now.rates[field]);
    }
  }
  samples.push(now);

  document.title = `spool node ${now.node}`;
  byId("node").textContent = `node ${now.node}`;
  const controller = now.controller === null ? "no active controller" : `controller ${now.controller}`;
  byId("about").textContent = `${controller} · cluster ${now.cluster} · version ${now.version}`;
  if (now.unhealthy) showStatus("bad", "stuck", now.unhealthy);
  else if (now.unready) showStatus("warn", "not ready", now.unready);
  else showStatus("good", "ready", "");
  byId("connections").textContent = whole(sum(now.cores.map((core) => core.connections)));
  byId("p99").textContent = duration(percentile(bucketsBetween(earlier, now, "Produce"), now.boundsUs, 0.99));
  chart("throughput", ["written", "sent"], byteRate, 1000);
  chart("latency", ["p50", "p99"], duration, 100);
  showApis(earlier, now);
  showCores(last, now);
}

function showApis(before, now) {
  const apis = Object.entries(now.apis).map(([api, all]) => ({ api, all, lately: bucketsBetween(before, now, api) }));
  apis.sort((a, b) => sum(b.all.buckets) - sum(a.all.buckets));
  const rows = apis.map(({ api, all, lately }) => {
    const errors = sum(Object.values(all.errors));
    const isFailing = errors > sum(Object.values(before.apis[api]?.errors ?? {}));
    const names = Object.entries(all.errors).map(([name, count]) => `${name}: ${whole(count)}`);
    return [
      cell("", api),
      cell("n", rate(sum(lately) / (now.seconds - before.seconds || 1))),
      ...[0.5, 0.99, 0.999].map((share) => cell("n", duration(percentile(lately, now.boundsUs, share)))),
      cell("n", whole(sum(all.buckets))),
      titled(cell(isFailing ? "n bad" : "n dim", whole(errors)), names.join("\n")),
    ];
  });
  fill("apis", rows, "No requests yet.");
}

function showCores(before, now) {
  const rows = now.cores.map((core, index) => {
    const share = (field) => Math.min(1, (core[field] - before.cores[index][field]) / 1e9 / (now.seconds - before.seconds || 1));
    return [
      cell("", index),
      core.stuck ? bar(["bad", 1]) : bar(["first", share("busyNs")], ["faint", share("pollingNs")]),
      core.stuck ? cell("n bad", "stuck") : cell("n", `${Math.round(100 * share("busyNs"))}%`),
      cell(core.stalls > before.cores[index].stalls ? "n bad" : "n", whole(core.stalls)),
      cell("n", whole(core.connections)),
      cell("n", whole(core.partitions)),
      titled(cell("n", `${Math.round((100 * core.memory) / core.budget)}%`), `${bytes(core.memory)} of ${bytes(core.budget)}`),
    ];
  });
  fill("cores", rows, "This node is no broker.");
}

let tables = { complete: true, disks: [], partitions: [], groups: [] };

/** Shows the first of the items that the table's filter lets through. */
function showList(id, items, notes, toRow) {
  const filter = byId(`${id}-filter`).value.trim().toLowerCase();
  const found = items.filter((item) => item.name.toLowerCase().includes(filter));
  if (found.length > MAX_ROWS) notes.push(`the first ${MAX_ROWS} are shown`);
  if (!tables.complete) notes.push("some figures are missing");
  byId(`${id}-note`).textContent = notes.join(" · ");
  fill(id, found.slice(0, MAX_ROWS).map(toRow), items.length ? "None has such a name." : "None.");
}

function showPartitions() {
  const partitions = tables.partitions.map(([topic, index, leader, replicas, isr, here, damaged]) => {
    const trouble = leader < 0 ? 3 : damaged.length ? 2 : isr.length < replicas.length ? 1 : 0;
    return { name: `${topic}-${index}`, isInternal: topic.startsWith("__"), trouble, leader, replicas, isr, here, damaged };
  });
  partitions.sort((a, b) => b.trouble - a.trouble || a.isInternal - b.isInternal);
  const states = [["good", "in sync"], ["warn", "under-replicated"], ["bad", "damaged"], ["bad", "offline"]];
  const notes = [`${whole(partitions.length)} in the cluster`];
  for (const trouble of [3, 2, 1]) {
    const count = partitions.filter((partition) => partition.trouble === trouble).length;
    if (count) notes.push(`${whole(count)} ${states[trouble][1]}`);
  }
  showList("partitions", partitions, notes, ({ name, trouble, leader, replicas, isr, here, damaged }) => [
    nameCell(name),
    cell(...states[trouble]),
    cell("n", leader < 0 ? "none" : leader),
    cell("", ...replicas.map((id) => {
      const fault = damaged.includes(id) ? "damaged" : isr.includes(id) ? null : "outside the ISR";
      const [className, title] = fault ? ["bad", fault] : ["good", "in the ISR"];
      return titled(element("span", `replica ${className}`, id), title);
    })),
    ...[whole, whole, bytes].map((format, index) => cell("n", here ? format(here[index]) : "–")),
  ]);
}

function showGroups() {
  const groups = tables.groups.map((group) => {
    const [lag, unknown] = [0, 1].map((index) => sum(Object.values(group.topics).map((topic) => topic[index])));
    return { ...group, lag, unknown };
  });
  groups.sort((a, b) => b.lag - a.lag || (a.name < b.name ? -1 : 1));
  const notes = [`${whole(groups.length)} coordinated by this broker`];
  showList("groups", groups, notes, ({ name, state, members, clients, topics, lag, unknown }) => {
    const lags = Object.entries(topics).map(([topic, [its]]) => `${topic}: ${whole(its)}`);
    if (unknown) lags.push(`and ${plural(unknown, "partition")} without an in-sync replica on this broker`);
    return [
      nameCell(name),
      cell({ Stable: "good", Empty: "dim" }[state] ?? "warn", state),
      cell("n", whole(members)),
      nameCell(clients.join(", ") + (members > clients.length ? ", …" : "")),
      nameCell(Object.keys(topics).join(", ")),
      titled(cell("n", lags.length ? (unknown ? "≥ " : "") + whole(lag) : "–"), lags.join("\n")),
    ];
  });
}

function showTables(newest) {
  tables = newest;
  const disks = tables.disks.map(({ directory, size, free }) => [
    nameCell(directory),
    bar([free < size / 10 ? "bad" : "first", 1 - free / size]),
    cell("n", `${bytes(free)} free`),
  ]);
  fill("disks", disks, "None can be read.");
  showPartitions();
  showGroups();
}

/** Asks again a while after each answer, and not at all while the page is hidden. */
async function follow(path, pauseMs, show, fail) {
  for (;;) {
    if (!document.hidden) {
      const asking = fetch(path, { signal: AbortSignal.timeout(10 * pauseMs) });
      await asking.then((response) => response.json()).then(show, fail).catch(reportError);
    }
    await new Promise((resume) => setTimeout(resume, pauseMs));
  }
}

byId("partitions-filter").addEventListener("input", showPartitions);
byId("groups-filter").addEventListener("input", showGroups);
follow(
  "live.json",
  1000,
  (live) => {
    document.body.classList.remove("stale");
    showLive(live);
  },
  () => {
    document.body.classList.add("stale");
    showStatus("bad", "no answer", "the figures below are the last that came");
  },
);
follow("tables.json", 3000, showTables, () => showTables({ ...tables, complete: false }));
