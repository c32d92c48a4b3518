# For the scrape job `reach`. The chart puts its own job's name in that place.
groups:
  - name: reach-records
    rules:
      - record: tool:reach_calls:rate5m
        expr: sum by (job, team, tool) (rate(reach_calls_total{job="reach"}[5m]))
      # What the tool or the fleet is to blame for: not a caller's mistake, a refusal or a ToolError.
      - record: tool:reach_failures:rate5m
        expr: >-
          sum by (job, team, tool) (rate(reach_calls_total{job="reach",
          error=~"UpstreamError|Timeout|CircuitOpen|WorkerLost|Unavailable|InternalError"}[5m]))
      - record: tool:reach_turned_away:rate5m
        expr: sum by (job, team, tool) (rate(reach_calls_total{job="reach", error=~"Expired|Overloaded|RateLimited"}[5m]))
      - record: tool:reach_call_duration_seconds:p95_5m
        expr: histogram_quantile(0.95, sum by (job, team, tool, le) (rate(reach_call_duration_seconds_bucket{job="reach"}[5m])))
      - record: tool:reach_wait_seconds:p95_5m
        expr: histogram_quantile(0.95, sum by (job, team, tool, le) (rate(reach_wait_seconds_bucket{job="reach"}[5m])))
      # Every keeper reports the same gauges.
      - record: tool_state:reach_queue_depth:max
        expr: max by (job, team, tool, state) (reach_queue_depth{job="reach"})
      - record: budget:reach_budget_share:max
        expr: max by (job, team, agent, budget, each, then) (reach_budget_used{job="reach"} / (reach_budget_max > 0))

  - name: reach-budgets
    rules:
      - alert: ReachBudgetNearlySpent
        expr: budget:reach_budget_share:max{job="reach", each="agent"} >= 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has used {{ $value | humanizePercentage }} of its budget for {{ $labels.budget }}."
      # One user who gets there is what such a budget is for, and needs nobody woken.
      - alert: ReachUserBudgetNearlySpent
        expr: budget:reach_budget_share:max{job="reach", each="user"} >= 0.9
        labels: {severity: info}
        annotations:
          summary: "A user of {{ $labels.agent }} has used {{ $value | humanizePercentage }} of the budget for {{ $labels.budget }}. `reach status` names them."

  - name: reach-fleet
    rules:
      - alert: ReachKeeperAbsent
        expr: absent(reach_redis_up{job="reach"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No keeper answers, so no other alert can fire, and audit events may be piling up in Redis.
      - alert: ReachRedisDown
        expr: max by (job) (reach_redis_up{job="reach"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No keeper reaches Redis. Without it, no call is accepted.
      - alert: ReachRedisUnprotected
        expr: max by (job) (reach_redis_unprotected{job="reach"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Redis has no replica left. It goes on serving, but a failover could lose calls.
      - alert: ReachRedisEmptied
        expr: max by (job) (reach_redis_emptied{job="reach"}) == 1
        labels: {severity: critical}
        annotations:
          summary: Redis lost its data, and with it the calls that had not ended. See `reach audit list --event redis_emptied`.
      - alert: ReachMemoryShareFull
        expr: max by (job) (reach_memory_share_used{job="reach"}) >= 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: An agent's waiting calls fill its share of memory, so more are refused. `reach status` names it.
      - alert: ReachNoWorkers
        expr: max by (job) (reach_workers{job="reach"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker is alive. A registry that fails its checks stops them at start; see their logs.
      - alert: ReachWorkersUnconfined
        expr: max by (job) (reach_workers_unconfined{job="reach"}) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker runs tool code unconfined, so any tool can read all of its secrets. See `reach status`.
      - alert: ReachAuditLagging
        expr: max by (job) (reach_audit_lag_seconds{job="reach"}) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Audit events are not being stored. Check the database before Redis fills and refuses calls.
      - alert: ReachAuditUnreadable
        expr: sum by (job) (increase(reach_audit_unreadable_total{job="reach"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Events were stored undecoded. See `reach audit list --event unreadable`.

  - name: reach-tools
    rules:
      # Over a window, because calls that nobody takes expire, and leave the queue empty in between.
      - alert: ReachToolUnserved
        expr: >-
          max by (job, team, tool) (max_over_time(reach_queue_depth{job="reach", state="released"}[2m])) > 0
          and max by (job, team, tool) (reach_tool_workers{job="reach"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tool }} is being called, and no worker runs it."
      - alert: ReachToolFailing
        expr: >-
          tool:reach_failures:rate5m{job="reach"} / tool:reach_calls:rate5m > 0.05
          and tool:reach_failures:rate5m * 300 >= 3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tool }} fails {{ $value | humanizePercentage }} of its calls."
      - alert: ReachCallsTurnedAway
        expr: >-
          tool:reach_turned_away:rate5m{job="reach"} / tool:reach_calls:rate5m > 0.05
          and tool:reach_turned_away:rate5m * 300 >= 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.tool }} cannot start in time."
      # A breaker is half open between its tries, and stays so once nobody calls.
      - alert: ReachBreakerOpen
        expr: max by (job, team, tool) (max_over_time(reach_breaker_state{job="reach", state="open"}[1m])) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The circuit breaker of {{ $labels.tool }} keeps opening. Check its upstream.
      # Agents and waits are long by nature.
      - alert: ReachToolSlow
        expr: tool:reach_call_duration_seconds:p95_5m{job="reach", tool!~"agent[.].*|reach[.]wait_result"} > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One call in twenty to {{ $labels.tool }} runs for over 10 s.
      - alert: ReachToolSaturated
        expr: >-
          tool_state:reach_queue_depth:max{job="reach", state="released"} > 0
          and on (job, tool) tool:reach_wait_seconds:p95_5m > 1
          and on (job, tool) reach_tool_workers > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.tool }} wait on workers. Add workers for it.
      - alert: ReachLimitBinding
        expr: max by (job, team, tool, of, limit) (reach_limit_binding{job="reach", limit!="paused"})
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Calls to {{ $labels.tool }} wait on the {{ $labels.of }}'s {{ $labels.limit }}. More workers would not help.
      - alert: ReachToolPaused
        expr: max by (job, team, tool) (reach_tool_paused{job="reach"}) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.tool }} has been paused for an hour."
      - alert: ReachApprovalsIgnored
        expr: >-
          tool_state:reach_queue_depth:max{job="reach", state="awaiting_approval"} > 0
          unless on (job, tool) increase(reach_approvals_total{outcome!="requested"}[5m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.tool }} await approval, and nobody has decided one for an hour.
