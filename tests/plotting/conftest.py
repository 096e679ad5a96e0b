from tests.report.conftest import picture_variant as picture_variant
