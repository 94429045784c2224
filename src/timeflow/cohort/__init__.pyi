from ._compare import compare as compare
from ._project import project as project
from ._project_files import project_files as project_files
from ._project_files import with_earlier_files as with_earlier_files
from ._reference import Reference as Reference
from ._reference import as_reference as as_reference
