"""`python -m devtools.dashboards`: writes the dashboards into the chart."""

from devtools.dashboards.files import FOLDER, rendered

for name, text in rendered().items():
    (FOLDER / name).write_text(text)
