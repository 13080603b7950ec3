"""The HTTP server. A request takes this way through it:

1. `listener` accepts it, and `guards` checks its source, key and size.
2. A route in `protocols` translates it to one `Task` for each reply that it asks for.
3. `catalog` finds the model that it names, and `model_pool` loads that if need be and keeps it for the request.
4. `service` reads any files in the tasks and starts them, and `runner` takes them through the engine on one thread.
5. The protocol's writer translates the replies back, and `events` sends them if they are streamed.
"""

from gemlet.server.app import create_app
from gemlet.server.settings import Settings

__all__ = ["Settings", "create_app"]
