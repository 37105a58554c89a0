"""Running on Ray clusters, one to a region.

The coordinator reaches a cluster only through its HTTP API, and imports no Ray. For each region that it
uses it submits one Ray job, the agent, which holds a warm actor on each host that it needs. An actor runs
the same worker process as a laptop does. So a step costs a message, and not a job submission.

    site -> link -> (orders, through the cluster) -> agent -> crew -> host -> worker
            link <- (events, through the store)   <- agent

Orders carry code and secrets, so they go through the cluster's authenticated key-value store and are
deleted on receipt. Events are plain JSON.
"""
