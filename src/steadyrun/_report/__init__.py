"""Tables, curves and pages about runs, for the command. Nothing here imports torch."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._report._checkpoints import (
        Checkpoint,
        inspect_checkpoints,
        record_problem,
        verify_run,
    )
    from steadyrun._report._compare import compare
    from steadyrun._report._curves import Curve, Floats, read_curves
    from steadyrun._report._figures import (
        bands_figure,
        curves_figure,
        heatmap_figure,
        render_figure,
        styled,
    )
    from steadyrun._report._formats import (
        LIMIT,
        as_csv,
        decimals,
        format_number,
        format_setting,
        format_span,
        printable,
    )
    from steadyrun._report._groups import (
        Group,
        Measure,
        group_axes,
        group_runs,
        measure_runs,
        winner,
    )
    from steadyrun._report._keys import find_key
    from steadyrun._report._listing import FIELDS, column_names, read_runs
    from steadyrun._report._page import build_page
    from steadyrun._report._remote import placed, readable
    from steadyrun._report._select import (
        check_metrics,
        column_headings,
        differing_settings,
        leading_metrics,
        metric_names,
        ordered_runs,
        require_runs,
        select_runs,
    )
    from steadyrun._report._summary import (
        DAMAGED,
        Summary,
        current_record,
        summarize,
    )
else:
    __getattr__, __dir__ = lazy_names(__name__)
