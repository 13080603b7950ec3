"""Everything that touches Ray. Ray reads its settings on import, so import it only inside `Cluster.connect`.

`connection` starts or joins a cluster, and `ray_internals` holds every use of Ray's private parts. `workers` runs
`gemlet extract` on a cluster. The rest runs `gemlet serve` on Ray Serve, with a `front` in the command's own process
and the whole app in each `replica`.

Serve's own proxy is not used. It listens on every node of a shared cluster, has no place for guards that must come
before a body is read, and cannot be told which replica to take. So each replica is a deployment of its own.
"""
