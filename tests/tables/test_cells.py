from datetime import datetime

import numpy

from headrace.tables.cells import builtin


def test_numpys_finest_times_stay_times():
    times = numpy.array(["2024-03-01T12:00", "NaT"], "datetime64[ns]")
    noon = datetime.fromisoformat("2024-03-01T12:00")
    assert builtin({"one": times[0], "all": times}) == {"one": noon, "all": [noon, None]}
