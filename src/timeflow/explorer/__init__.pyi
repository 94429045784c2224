from ._server import Explorer as Explorer
from ._session import Session as Session
