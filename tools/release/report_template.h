// report.html, as an inja template. Every value is escaped, and the page loads and runs nothing.
#pragma once

namespace ampguard::gate {

inline constexpr const char* kReportTemplate = R"html(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>ampguard: {% if passed %}pass{% else %}block{% endif %}</title>
<style>
:root { color-scheme: light dark; --ink: #1c2128; --soft: #59636e; --rule: #d8dee4; --paper: #fff;
  --good: #116329; --good-fill: #e2f7e7; --bad: #a40e26; --bad-fill: #ffebe9; --reported: #c2570c; --fixed: #0969da; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --soft: #9aa4af; --rule: #363d46; --paper: #0d1117;
  --good: #6fdd8b; --good-fill: #12301c; --bad: #ff9a93; --bad-fill: #3d1518; --reported: #f0883e; --fixed: #58a6ff; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1080px;
  margin: 24px auto; padding: 0 20px; overflow-wrap: anywhere; }
header { padding: 14px 20px; border-radius: 8px; }
h1, header p { margin: 0; }
h2 { font-size: 18px; margin: 24px 0 6px; }
h3 { font-size: 14px; margin: 0; }
p { margin: 4px 0; }
a { color: var(--fixed); }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: 4px 10px; border-bottom: 1px solid var(--rule); }
th, small, .quiet { color: var(--soft); }
.good { color: var(--good); background: var(--good-fill); }
.bad { color: var(--bad); background: var(--bad-fill); font-weight: 600; }
span.good, span.bad { padding: 0 6px; border-radius: 4px; }
pre { white-space: pre-wrap; margin: 2px 0 8px; font-size: 13px; }
pre.command { border: 1px solid var(--rule); border-radius: 4px; padding: 6px 8px; user-select: all; }
section { content-visibility: auto; contain-intrinsic-size: auto 600px; }
.check { display: flex; flex-wrap: wrap; gap: 0 16px; padding: 10px 0; border-top: 1px solid var(--rule); font-size: 13px; }
.check > div { flex: 1 1 300px; }
svg { width: 320px; height: 112px; font-size: 11px; overflow: visible; }
svg text { fill: var(--soft); }
svg path { fill: none; stroke-width: 1.6; stroke-linecap: round; stroke-linejoin: round; }
svg .axis { stroke: var(--rule); stroke-width: 1; }
.reported { stroke: var(--reported); color: var(--reported); }
.fixed { stroke: var(--fixed); color: var(--fixed); }
svg .reported.line { stroke-width: 4; opacity: .6; }
</style>
<header class="{% if passed %}good{% else %}bad{% endif %}">
<h1>{% if passed %}PASS{% else %}BLOCK{% endif %}</h1>
<p>{{ headline }}</p>
</header>
{% if length(blockers) > 0 %}
<h2>What blocks the release</h2>
{% for blocker in blockers %}
<h3>{{ blocker.subject }}</h3><pre>{{ blocker.reason }}</pre>
{% if blocker.rerun != "" %}<pre class="command">{{ blocker.rerun }}</pre>{% endif %}
{% endfor %}
{% endif %}
<h2>Cases</h2>
<table>
<tr><th>Case</th>{% for backend in backends %}<th>{{ backend.name }}{% if backend.required %}&nbsp;<small>(required)</small>{% endif %}</th>{% endfor %}<th>Evidence</th></tr>
{% for case in cases %}
<tr><td><a href="#case-{{ loop.index }}">{{ case.name }}</a></td>{% for cell in case.cells %}<td class="{{ cell.tone }}" title="{{ cell.reason }}">{{ cell.status }}</td>{% endfor %}<td><small>{{ case.evidence }}</small></td></tr>
{% endfor %}
</table>
{% if compared %}
<h2>Against the baseline</h2>
{% if length(changes) == 0 %}<p>No change.</p>{% endif %}
{% for change in changes %}
<h3>{{ change.heading }}</h3><ul>{% for item in change.items %}<li>{{ item }}</li>{% endfor %}</ul>
{% endfor %}
{% endif %}
<h2>Environment</h2>
<p>Commit <code>{{ commit }}</code>, sources <code>{{ sources }}</code></p>
<table>
<tr><th>Back ends run</th><th>LibTorch</th><th>CUDA</th><th>cuDNN</th><th>Driver</th><th>GPUs</th></tr>
{% for row in environments %}<tr>{% for value in row %}<td>{{ value }}</td>{% endfor %}</tr>{% endfor %}
</table>
{% if length(ratios) > 0 %}
<h2>Benchmark</h2>
<table>
<tr><th>Hardware</th><th>Workload</th><th>vs stock</th><th>vs chain</th><th>vs tuned</th><th>of floor</th></tr>
{% for row in ratios %}<tr>{% for value in row %}<td>{{ value }}</td>{% endfor %}</tr>{% endfor %}
</table>
{% endif %}
{% for case in cases %}
<section id="case-{{ loop.index }}">
<h2>{{ case.name }}</h2>
{% if case.url == "" %}<p class="quiet">This case left no result.</p>{% else %}
<p>{% if case.linked %}<a href="{{ case.url }}" rel="noreferrer">{{ case.url }}</a>{% else %}{{ case.url }}{% endif %}</p>
<p><b>Symptom.</b> {{ case.symptom }}</p>
<p><b>Cause.</b> {{ case.cause }}</p>
<p><small><b class="reported">&#9473; reported</b> &nbsp; <b class="fixed">&#9472; fixed</b> &nbsp; &#215; skipped step</small></p>
{% endif %}
{% for check in case.checks %}
<div class="check"><div>
<h3>{{ check.name }}</h3>
<p><span class="{{ check.tone }}">{{ check.status }}</span> on {{ check.backend }}{% if check.launches > 0 %}, {{ check.launches }} kernel launches{% endif %}</p>
{% if check.symptom != "" %}<p><b class="reported">Reported ({{ check.evidence }}):</b> {{ check.symptom }}</p>{% endif %}
{% if check.reason != "" %}<pre>{{ check.reason }}</pre>{% endif %}
</div>
{% for plot in check.plots %}
<svg viewBox="0 0 320 112" role="img" aria-label="{{ plot.title }} by step">
<text x="56" y="11">{{ plot.title }}</text><path class="axis" d="M52 16V96H316"/>
<g text-anchor="end">{% if plot.flat %}<text x="48" y="60">{{ plot.high }}</text>{% else %}<text x="48" y="24">{{ plot.high }}</text><text x="48" y="95">{{ plot.low }}</text>{% endif %}<text x="316" y="109">step {{ plot.steps }}</text></g>
<path class="reported line" d="{{ plot.reported.line }}"/><path class="reported" d="{{ plot.reported.skips }}"/>
<path class="fixed" d="{{ plot.fixed.line }}"/><path class="fixed" d="{{ plot.fixed.skips }}"/>
</svg>
{% endfor %}
</div>
{% endfor %}
</section>
{% endfor %}
</html>
)html";

}  // namespace ampguard::gate
