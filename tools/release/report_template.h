// report.html, as inja templates. Every value is escaped, and the page loads and runs nothing.
#pragma once

namespace ampguard::gate {

inline constexpr const char* kBlockerTemplate = R"html(<div class="blocker">
{% if blocker.subject != "" %}<a href="#{{ blocker.anchor }}">{{ blocker.subject }}</a>{% endif %}
<pre>{{ blocker.reason }}</pre>
{% if blocker.rerun != "" %}<pre class="command">{{ blocker.rerun }}</pre>{% endif %}
{% if blocker.log != "" %}<a href="{{ blocker.log }}">Log</a>{% endif %}
</div>
)html";

inline constexpr const char* kReportTemplate = R"html(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>ampguard: {% if passed %}pass{% else %}block{% endif %}</title>
<style>
:root { color-scheme: light dark; --ink: #1c2128; --soft: #59636e; --rule: #d8dee4; --paper: #fff;
  --good: #116329; --good-fill: #e2f7e7; --bad: #a40e26; --bad-fill: #ffebe9; --excused: #7d4e00; --excused-fill: #fff4c2;
  --reported: #c2570c; --fixed: #0969da; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --soft: #9aa4af; --rule: #363d46; --paper: #0d1117;
  --good: #6fdd8b; --good-fill: #12301c; --bad: #ff9a93; --bad-fill: #3d1518; --excused: #eac54f; --excused-fill: #362c0a;
  --reported: #f0883e; --fixed: #58a6ff; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1080px;
  margin: 16px auto; padding: 0 14px; overflow-wrap: anywhere; }
header { padding: 12px 16px; border-radius: 8px; }
header p { font-weight: 400; }
h1, header p, dd { margin: 0; }
h2 { font-size: 18px; margin: 22px 0 6px; }
h3 { font-size: 15px; margin: 0; }
p { margin: 4px 0; }
a { color: var(--fixed); }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 14px; font-size: 14px; }
dd a { margin-right: 10px; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: 4px 8px; border-bottom: 1px solid var(--rule); overflow-wrap: break-word; }
td:first-child { overflow-wrap: anywhere; min-width: 6em; }
th, dt, small, .quiet { color: var(--soft); }
.good { color: var(--good); background: var(--good-fill); }
.bad { color: var(--bad); background: var(--bad-fill); font-weight: 600; }
.excused { color: var(--excused); background: var(--excused-fill); }
.chip { padding: 0 6px; border-radius: 4px; font-size: 13px; display: inline-block; }
.mark { display: inline-block; width: 1.2em; text-align: center; font-size: 12px; }
pre { white-space: pre-wrap; margin: 2px 0 6px; font-size: 13px; max-height: 16em; overflow-y: auto; }
pre.command { border: 1px solid var(--rule); border-radius: 4px; padding: 6px 8px; user-select: all; }
.cause { border-left: 4px solid var(--bad); padding: 2px 0 2px 12px; margin: 12px 0; }
.blocker { margin: 4px 0 8px; font-size: 14px; }
summary { cursor: pointer; padding: 5px 0; }
.group { border-bottom: 1px solid var(--rule); }
.row { margin-left: 12px; border-top: 1px solid var(--rule); }
.check { padding: 8px 0; font-size: 13px; }
svg { width: 320px; max-width: 100%; margin-right: 12px; font-size: 11px; overflow: visible; }
svg text { fill: var(--soft); }
svg path { fill: none; stroke-width: 1.6; stroke-linecap: round; stroke-linejoin: round; }
svg .axis { stroke: var(--rule); stroke-width: 1; }
svg .parting { stroke: var(--bad); stroke-width: 1; stroke-dasharray: 3 3; }
.reported { stroke: var(--reported); color: var(--reported); }
.fixed { stroke: var(--fixed); color: var(--fixed); }
svg .reported.line { stroke-width: 4; opacity: .6; }
</style>
<header class="{% if passed %}good{% else %}bad{% endif %}">
<h1>{% if passed %}PASS{% else %}BLOCK{% endif %}</h1>
<p>{{ headline }}</p>
</header>
<dl>
<dt>Date</dt><dd>{{ date }} UTC</dd>
<dt>Duration</dt><dd>{{ duration }}</dd>
{% if project_commit != "" %}<dt>Project</dt><dd><code>{{ project_commit }}</code></dd>{% endif %}
<dt>ampguard</dt><dd><code>{{ commit }}</code>, sources <code>{{ sources }}</code></dd>
{% if length(versions) > 0 %}<dt>Versions</dt><dd>{% for line in versions %}<div>{{ line }}</div>{% endfor %}</dd>{% endif %}
{% if length(logs) > 0 %}<dt>Logs</dt><dd>{% for log in logs %}<a href="{{ log.link }}">{{ log.name }}</a> {% endfor %}</dd>{% endif %}
</dl>
{% if length(causes) > 0 %}<h2>What blocks the release</h2>{% endif %}
{% for cause in causes %}
<section class="cause">
<h3>{{ cause.title }}</h3>
{% set blocker = cause.first %}{% include "blocker" %}
{% if cause.consequence != "" %}<p>{{ cause.consequence }}</p>{% endif %}
{% if length(cause.others) > 0 %}<details><summary>{{ length(cause.others) }} more</summary>
{% for other in cause.others %}{% set blocker = other %}{% include "blocker" %}{% endfor %}
</details>{% endif %}
</section>
{% endfor %}
<h2>Environments</h2>
<table>
<tr><th>Environment</th><th>Cases</th><th>Test programs</th></tr>
{% for column in columns %}
<tr><td>{{ column.name }} <small>{{ column.needs }}{% if not column.required %}not required{% endif %}</small></td>{% for tally in column.tallies %}<td class="{{ tally.tone }}">{{ tally.text }}</td>{% endfor %}</tr>
{% endfor %}
</table>
{% if length(quarantine) > 0 %}<h2>In quarantine</h2>{% endif %}
{% for entry in quarantine %}
<p><b>{{ entry.check }}</b> of {{ entry.subject }}{% if entry.environment != "" %} on {{ entry.environment }}{% endif %}, until {{ entry.until }} <span class="chip excused">{{ entry.state }}</span><br>{{ entry.reason }}</p>
{% endfor %}
{% if compared %}
<h2>Against the baseline</h2>
{% if length(changes) == 0 %}<p>No change.</p>{% endif %}
{% for change in changes %}
<details{% if length(change.items) <= 5 %} open{% endif %}><summary>{{ change.heading }}: {{ length(change.items) }}</summary><ul>{% for item in change.items %}<li>{{ item }}</li>{% endfor %}</ul></details>
{% endfor %}
{% endif %}
{% if length(ratios) > 0 %}
<h2>Benchmark</h2>
<table>
<tr><th>Workload</th><th>vs stock</th><th>vs chain</th><th>vs tuned</th><th>of floor</th></tr>
{% for row in ratios %}<tr>{% for value in row %}<td>{{ value }}</td>{% endfor %}</tr>{% endfor %}
</table>
{% endif %}
<h2>Cases and tests</h2>
{% if earlier > 0 %}<p><small>The marks after a case are its earlier verdicts, the oldest first.</small></p>{% endif %}
{% for group in groups %}
<details class="group"{% if group.unfolded %} open{% endif %}><summary><b>{{ group.title }}</b> <small>{{ length(group.rows) }}</small>{% if group.blocking > 0 %} <span class="chip bad">{{ group.blocking }} blocking</span>{% endif %}</summary>
{% for row in group.rows %}
<details class="row"{% if row.unfolded %} open{% endif %}><summary>{{ row.name }}
{% for cell in row.cells %} <span class="chip {{ cell.tone }}" title="{{ cell.status }}">{{ cell.column }}{% if not cell.plain %}: {{ cell.status }}{% endif %}</span>{% endfor %}
 {% for mark in row.history %}<span class="mark {{ mark.tone }}" title="{{ mark.text }}">{{ mark.sign }}</span>{% endfor %}
</summary>
<div id="{{ row.anchor }}">
{% if row.url != "" %}<p>{% if row.linked %}<a href="{{ row.url }}" rel="noreferrer">{{ row.url }}</a>{% else %}{{ row.url }}{% endif %}</p>{% endif %}
{% if row.symptom != "" %}<p><b>Symptom.</b> {{ row.symptom }}</p>{% endif %}
{% if row.cause != "" %}<p><b>Cause.</b> {{ row.cause }}</p>{% endif %}
{% if row.evidence != "" %}<p><b>Evidence.</b> {{ row.evidence }}</p>{% endif %}
{% if length(row.history) > 0 %}<p><b>History.</b> <small>{% for mark in row.history %}{% if mark.is_news %}{% if not loop.is_first %}; {% endif %}{{ mark.text }}{% endif %}{% endfor %}</small></p>{% endif %}
{% for cell in row.cells %}{% if cell.reason != "" %}<pre>{{ cell.column }}{% if cell.check != "" %}, {{ cell.check }}{% endif %}: {{ cell.reason }}</pre>{% endif %}{% endfor %}
{% for check in row.checks %}
<div class="check">
<p><b>{{ check.name }}</b> <span class="chip {{ check.tone }}">{{ check.status }}</span> on {{ check.backend }}{% if check.launches > 0 %}, {{ check.launches }} kernel launches{% endif %}{% if check.log != "" %}, <a href="{{ check.log }}">log</a>{% endif %}</p>
{% if check.symptom != "" %}<p><b class="reported">Reported ({{ check.evidence }}):</b> {{ check.symptom }}</p>{% endif %}
{% if check.reason != "" %}<pre>{{ check.reason }}</pre>{% endif %}
{% for plot in check.plots %}
<svg viewBox="0 0 320 112" role="img" aria-label="{{ plot.title }} by step">
<text x="56" y="11">{{ plot.title }}</text><path class="axis" d="M52 16V96H316"/>
<g text-anchor="end">{% if plot.flat %}<text x="48" y="60">{{ plot.high }}</text>{% else %}<text x="48" y="24">{{ plot.high }}</text><text x="48" y="95">{{ plot.low }}</text>{% endif %}<text x="316" y="109">step {{ plot.steps }}</text></g>
{% if plot.parting > 0 %}<path class="parting" d="M{{ plot.parting }} 16V96"/>{% endif %}
<path class="reported line" d="{{ plot.reported.line }}"/><path class="reported" d="{{ plot.reported.skips }}"/>
<path class="fixed" d="{{ plot.fixed.line }}"/><path class="fixed" d="{{ plot.fixed.skips }}"/>
</svg>
{% endfor %}
{% if length(check.plots) > 0 %}<p><small><b class="reported">&#9473; {% if check.golden %}expected{% else %}reported{% endif %}</b> &nbsp; <b class="fixed">&#9472; {% if check.golden %}this run{% else %}fixed{% endif %}</b> &nbsp; &#215; skipped step{% if check.parts_at > 0 %} &nbsp; &#9482; they part at step {{ check.parts_at }}{% endif %}</small></p>{% endif %}
</div>
{% endfor %}
</div>
</details>
{% endfor %}
</details>
{% endfor %}
</html>
)html";

}  // namespace ampguard::gate
