from ._reference import Reference as Reference
