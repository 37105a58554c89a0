"""The Ray backend: one cluster for each region.

The coordinator uses only a cluster's HTTP API, and does not import Ray. It submits one Ray job to each
region, the agent, which keeps a warm actor on each host in use. An actor runs the same worker process as a
laptop does. So a step costs one message, not a job submission.

    router -> connection -> (messages, through the cluster) -> agent -> job runner -> actor -> worker
              connection <- (events, through the store)     <- agent

Messages carry code and secrets, so they go through the cluster's authenticated key-value store and are
deleted on receipt. Events are plain JSON.
"""
