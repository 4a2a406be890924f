// Keeps the lock pages up to date. They work without it.
"use strict";
{
    const INTERVAL = 2000;
    const TIMEOUT = 15000;

    const all = (selector) => [...document.querySelectorAll(selector)];
    const byId = (id) => document.getElementById(id);
    const rowKey = (node) => node.nodeName === "TR" && node.querySelector("[data-key]")?.dataset.key;
    const outline = (node) => `${node.cloneNode().outerHTML ?? node.nodeValue} ${rowKey(node)}`;

    // Changes only what differs, so that ticks, focus, selected text and a click under way survive.
    function morph(node, fresh) {
        if (node.isEqualNode(fresh)) {
            return;
        }
        const old = new Map([...node.childNodes].map((child) => [child, outline(child)]));
        const children = [...fresh.childNodes].map((child) => {
            const wanted = outline(child);
            for (const [kept, its] of old) {
                if (its === wanted) {
                    old.delete(kept);
                    morph(kept, child);
                    return kept;
                }
            }
            return child;
        });
        old.forEach((_, child) => child.remove());
        children.forEach((child, index) => {
            if (node.childNodes[index] !== child) {
                node.insertBefore(child, node.childNodes[index] ?? null);
            }
        });
    }

    async function refresh() {
        const response = await fetch(location.href, {
            headers: {"Dlock-Refresh": "1"},
            signal: AbortSignal.timeout(TIMEOUT),
        });
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        if (!page.getElementById("dlock-locks")) {
            throw new Error("This is an error page or the login page.");
        }
        const focused = document.activeElement;
        all("[data-live]").forEach((region) => morph(region, page.getElementById(region.id)));
        focused.focus({preventScroll: true});
        showSelection();
    }

    async function tick() {
        const started = performance.now();
        if (!document.hidden && byId("dlock-refresh").control.checked) {
            byId("dlock-stale").hidden = await refresh().then(() => true, () => false);
        }
        // A server that is struggling is asked less often.
        const took = performance.now() - started;
        setTimeout(tick, Math.min(Math.max(INTERVAL, 3 * took), TIMEOUT));
    }

    function showSelection() {
        const boxes = all(".action-select");
        const count = boxes.filter((box) => box.checked).length;
        const counter = byId("dlock-selected");
        const text = count ? counter.dataset.text.replace("{count}", count) : "";
        if (counter.textContent !== text) {
            counter.textContent = text;
        }
        all("#dlock-actions button").forEach((button) => { button.disabled = !count; });
        for (const toggle of all("#action-toggle")) {
            toggle.checked = count === boxes.length;
            toggle.indeterminate = count > 0 && count < boxes.length;
        }
    }

    document.addEventListener("DOMContentLoaded", () => {
        if (!byId("dlock-refresh")) {
            return;
        }
        byId("dlock-refresh").hidden = false;
        document.addEventListener("change", ({target}) => {
            if (target.id === "action-toggle") {
                all(".action-select").forEach((box) => { box.checked = target.checked; });
            }
            showSelection();
        });
        window.addEventListener("pageshow", showSelection);
        setTimeout(tick, INTERVAL);
    });
}
