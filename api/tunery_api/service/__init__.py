"""What the API does, apart from HTTP."""

from tunery_api.service.admin import Admin
from tunery_api.service.lookups import Lookups
from tunery_api.service.retuning import Retuning


class Service(Lookups, Retuning, Admin):
    pass
