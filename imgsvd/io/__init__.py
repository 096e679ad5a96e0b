"""Reading and writing image files as `Picture` and `Stream` objects, through one registry of formats."""

from imgsvd.io.formats import ReadOptions as ReadOptions
from imgsvd.io.reading import PathOrFile as PathOrFile
from imgsvd.io.reading import check_file_complete as check_file_complete
from imgsvd.io.reading import count_samples as count_samples
from imgsvd.io.reading import detect_format as detect_format
from imgsvd.io.reading import get_file_name as get_file_name
from imgsvd.io.reading import open_stream as open_stream
from imgsvd.io.reading import read as read
from imgsvd.io.registry import LOSSY_EXTENSIONS as LOSSY_EXTENSIONS
from imgsvd.io.registry import QUALITY_EXTENSIONS as QUALITY_EXTENSIONS
from imgsvd.io.registry import READ_EXTENSIONS as READ_EXTENSIONS
from imgsvd.io.registry import STREAMED_EXTENSIONS as STREAMED_EXTENSIONS
from imgsvd.io.registry import WRITE_EXTENSIONS as WRITE_EXTENSIONS
from imgsvd.io.stacking import open_stack as open_stack
from imgsvd.io.writing import apply_ome_suffix as apply_ome_suffix
from imgsvd.io.writing import choose_default_extension as choose_default_extension
from imgsvd.io.writing import list_dropped_metadata as list_dropped_metadata
from imgsvd.io.writing import open_output as open_output
from imgsvd.io.writing import resolve_extension as resolve_extension
from imgsvd.io.writing import to_bytes as to_bytes
from imgsvd.io.writing import write_image as write_image
from imgsvd.io.writing import write_stream as write_stream
from imgsvd.utils.atomic import write_bytes as write_bytes
