"""The child process of an import or an export. It runs no kernel.

It is the client's, since it reads and writes the client's files; and a child, since a damaged module can
crash TVM.
"""

from tunery.exchange import calls
from tunery.exchange.decoding import decode, translate
from tunery.exchange.encoding import records
from tunery.exchange.shortlist import shortlist
from tunery_core.sandbox.child import serve

if __name__ == "__main__":
    serve(
        {calls.DECODE: decode, calls.TRANSLATE: translate, calls.SHORTLIST: shortlist, calls.RECORDS: records}
    )
