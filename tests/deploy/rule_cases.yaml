# For `promtool test rules`. A sample a minute; each tool but `bad` is a near miss that must not fire.
rule_files: [../../deploy/chart/files/rules.yaml]
evaluation_interval: 1m

tests:
  - name: Redis goes, and then the keepers
    interval: 1m
    input_series:
      - {series: 'reach_redis_up{job="reach", instance="a"}', values: 0x10 stale}
      - {series: 'reach_redis_up{job="reach", instance="b"}', values: 1x5 0x4 stale}
      - {series: 'reach_redis_up{job="another"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: ReachRedisDown}
      - eval_time: 8m
        alertname: ReachRedisDown
        exp_alerts:
          - exp_labels: {job: reach, severity: critical}
            exp_annotations: {summary: "No keeper reaches Redis. Without it, no call is accepted."}
      - {eval_time: 10m, alertname: ReachKeeperAbsent}
      - eval_time: 14m
        alertname: ReachKeeperAbsent
        exp_alerts:
          - exp_labels: {job: reach, severity: critical}
            exp_annotations:
              summary: No keeper answers, so no other alert can fire, and audit events may be piling up in Redis.

  - name: Redis loses its replica, its data, and its room for one agent
    interval: 1m
    input_series:
      - {series: 'reach_redis_unprotected{job="reach"}', values: 0 1 0 0 0 1x5}
      - {series: 'reach_redis_emptied{job="reach"}', values: 0x5 1x5}
      - {series: 'reach_memory_share_used{job="reach"}', values: 0.5 1 0.8 0.8 0.8 0.95x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: ReachRedisUnprotected}
      - eval_time: 9m
        alertname: ReachRedisUnprotected
        exp_alerts:
          - exp_labels: {job: reach, severity: warning}
            exp_annotations:
              summary: Redis has no replica left. It goes on serving, but a failover could lose calls.
      - {eval_time: 4m, alertname: ReachRedisEmptied}
      - eval_time: 9m
        alertname: ReachRedisEmptied
        exp_alerts:
          - exp_labels: {job: reach, severity: critical}
            exp_annotations:
              summary: Redis lost its data, and with it the calls that had not ended. See `reach audit list --event redis_emptied`.
      - {eval_time: 4m, alertname: ReachMemoryShareFull}
      - eval_time: 9m
        alertname: ReachMemoryShareFull
        exp_alerts:
          - exp_labels: {job: reach, severity: warning}
            exp_annotations:
              summary: An agent's waiting calls fill its share of memory, so more are refused. `reach status` names it.

  - name: a worker starts with REACH_UNCONFINED on a kernel without Landlock
    interval: 1m
    input_series:
      - {series: 'reach_workers_unconfined{job="reach"}', values: 0x3 1x3}
    alert_rule_test:
      - {eval_time: 2m, alertname: ReachWorkersUnconfined}
      - eval_time: 5m
        alertname: ReachWorkersUnconfined
        exp_alerts:
          - exp_labels: {job: reach, severity: warning}
            exp_annotations:
              summary: A worker runs tool code unconfined, so any tool can read all of its secrets. See `reach status`.

  - name: the workers and the database go
    interval: 1m
    input_series:
      - {series: 'reach_workers{job="reach"}', values: 2 0 2 2 2 0x5}
      - {series: 'reach_audit_lag_seconds{job="reach"}', values: 0 90 0 0 0 30+60x5}
      - {series: 'reach_audit_unreadable_total{job="reach"}', values: 0x5 1x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: ReachNoWorkers}
      - {eval_time: 4m, alertname: ReachAuditLagging}
      - {eval_time: 4m, alertname: ReachAuditUnreadable}
      - eval_time: 9m
        alertname: ReachNoWorkers
        exp_alerts:
          - exp_labels: {job: reach, severity: critical}
            exp_annotations:
              summary: No worker is alive. A registry that fails its checks stops them at start; see their logs.
      - eval_time: 9m
        alertname: ReachAuditLagging
        exp_alerts:
          - exp_labels: {job: reach, severity: critical}
            exp_annotations:
              summary: Audit events are not being stored. Check the database before Redis fills and refuses calls.
      - eval_time: 9m
        alertname: ReachAuditUnreadable
        exp_alerts:
          - exp_labels: {job: reach, severity: warning}
            exp_annotations: {summary: Events were stored undecoded. See `reach audit list --event unreadable`.}

  - name: a pool does not wake
    interval: 1m
    input_series:
      - {series: 'reach_queue_depth{job="reach", tool="bad", state="released"}', values: 1 0 1 0 1 0}
      - {series: 'reach_tool_workers{job="reach", tool="bad"}', values: 0x5}
      - {series: 'reach_queue_depth{job="reach", tool="asleep", state="released"}', values: 0x5}
      - {series: 'reach_tool_workers{job="reach", tool="asleep"}', values: 0x5}
      - {series: 'reach_queue_depth{job="reach", tool="waking", state="released"}', values: 0 0 1 1 0 0}
      - {series: 'reach_tool_workers{job="reach", tool="waking"}', values: 0 0 0 0 1 1}
    alert_rule_test:
      - {eval_time: 1m, alertname: ReachToolUnserved}
      - eval_time: 4m
        alertname: ReachToolUnserved
        exp_alerts:
          - exp_labels: {job: reach, tool: bad, severity: critical}
            exp_annotations: {summary: "bad is being called, and no worker runs it."}

  - name: calls fail
    interval: 1m
    input_series:
      - {series: 'reach_calls_total{job="reach", tool="bad", status="success"}', values: 0+70x20}
      - {series: 'reach_calls_total{job="reach", tool="bad", status="error", error="Timeout"}', values: 0+20x20}
      - {series: 'reach_calls_total{job="reach", tool="bad", status="error", error="Expired"}', values: 0+10x20}
      - {series: 'reach_calls_total{job="reach", tool="misused", status="error", error="ValidationError"}', values: 0+50x20}
      - {series: 'reach_calls_total{job="reach", tool="rare", status="error", error="Timeout"}', values: 0 1x3 2x3 3x3 4x8}
      - {series: 'reach_calls_total{job="reach", tool="busy", status="success"}', values: 0+1000x20}
      - {series: 'reach_calls_total{job="reach", tool="busy", status="error", error="Timeout"}', values: 0+10x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: ReachToolFailing}
      - {eval_time: 3m, alertname: ReachCallsTurnedAway}
      - eval_time: 12m
        alertname: ReachToolFailing
        exp_alerts:
          - exp_labels: {job: reach, tool: bad, severity: critical}
            exp_annotations: {summary: bad fails 20% of its calls.}
      - eval_time: 12m
        alertname: ReachCallsTurnedAway
        exp_alerts:
          - exp_labels: {job: reach, tool: bad, severity: warning}
            exp_annotations: {summary: 10% of the calls to bad cannot start in time.}

  - name: an upstream is down, or slow
    interval: 1m
    input_series:
      - {series: 'reach_breaker_state{job="reach", tool="bad", state="open"}', values: 1x15}
      - {series: 'reach_breaker_state{job="reach", tool="unused", state="half_open"}', values: 1x15}
      - {series: 'reach_call_duration_seconds_bucket{job="reach", tool="bad", le="10.0"}', values: 0+8x15}
      - {series: 'reach_call_duration_seconds_bucket{job="reach", tool="bad", le="30.0"}', values: 0+10x15}
      - {series: 'reach_call_duration_seconds_bucket{job="reach", tool="bad", le="+Inf"}', values: 0+10x15}
      - {series: 'reach_call_duration_seconds_bucket{job="reach", tool="agent.help", le="30.0"}', values: 0+10x15}
      - {series: 'reach_call_duration_seconds_bucket{job="reach", tool="agent.help", le="+Inf"}', values: 0+10x15}
    alert_rule_test:
      - {eval_time: 1m, alertname: ReachBreakerOpen}
      - {eval_time: 5m, alertname: ReachToolSlow}
      - eval_time: 14m
        alertname: ReachBreakerOpen
        exp_alerts:
          - exp_labels: {job: reach, tool: bad, severity: warning}
            exp_annotations: {summary: The circuit breaker of bad keeps opening. Check its upstream.}
      - eval_time: 14m
        alertname: ReachToolSlow
        exp_alerts:
          - exp_labels: {job: reach, tool: bad, severity: warning}
            exp_annotations: {summary: One call in twenty to bad runs for over 10 s.}

  - name: calls wait on workers, a limit and a pause
    interval: 1m
    input_series:
      - {series: 'reach_queue_depth{job="reach", tool="bad", state="released"}', values: 6x70}
      - {series: 'reach_tool_workers{job="reach", tool="bad"}', values: 1x70}
      - {series: 'reach_wait_seconds_bucket{job="reach", tool="bad", le="5.0"}', values: 0+10x70}
      - {series: 'reach_wait_seconds_bucket{job="reach", tool="bad", le="+Inf"}', values: 0+10x70}
      - {series: 'reach_queue_depth{job="reach", tool="brisk", state="released"}', values: 6x70}
      - {series: 'reach_tool_workers{job="reach", tool="brisk"}', values: 1x70}
      - {series: 'reach_wait_seconds_bucket{job="reach", tool="brisk", le="0.01"}', values: 0+10x70}
      - {series: 'reach_wait_seconds_bucket{job="reach", tool="brisk", le="+Inf"}', values: 0+10x70}
      - {series: 'reach_limit_binding{job="reach", tool="bad", of="upstream", limit="rate_limit"}', values: 1x70}
      - {series: 'reach_limit_binding{job="reach", tool="held", of="tool", limit="paused"}', values: 1x70}
      - {series: 'reach_tool_paused{job="reach", tool="held"}', values: 1x70}
    alert_rule_test:
      - {eval_time: 3m, alertname: ReachToolSaturated}
      - {eval_time: 10m, alertname: ReachLimitBinding}
      - {eval_time: 50m, alertname: ReachToolPaused}
      - eval_time: 10m
        alertname: ReachToolSaturated
        exp_alerts:
          - exp_labels: {job: reach, tool: bad, state: released, severity: warning}
            exp_annotations: {summary: Calls to bad wait on workers. Add workers for it.}
      - eval_time: 20m
        alertname: ReachLimitBinding
        exp_alerts:
          - exp_labels: {job: reach, tool: bad, of: upstream, limit: rate_limit, severity: info}
            exp_annotations: {summary: Calls to bad wait on the upstream's rate_limit. More workers would not help.}
      - eval_time: 65m
        alertname: ReachToolPaused
        exp_alerts:
          - exp_labels: {job: reach, tool: held, severity: info}
            exp_annotations: {summary: held has been paused for an hour.}

  - name: nobody decides
    interval: 1m
    input_series:
      - {series: 'reach_queue_depth{job="reach", tool="bad", state="awaiting_approval"}', values: 2x70}
      - {series: 'reach_approvals_total{job="reach", tool="bad", outcome="requested"}', values: 0+1x70}
      - {series: 'reach_queue_depth{job="reach", tool="attended", state="awaiting_approval"}', values: 2x70}
      - {series: 'reach_approvals_total{job="reach", tool="attended", outcome="approved"}', values: 0x30 1x39}
    alert_rule_test:
      - {eval_time: 50m, alertname: ReachApprovalsIgnored}
      - eval_time: 65m
        alertname: ReachApprovalsIgnored
        exp_alerts:
          - exp_labels: {job: reach, tool: bad, state: awaiting_approval, severity: warning}
            exp_annotations: {summary: "Calls to bad await approval, and nobody has decided one for an hour."}

  - name: budgets fill
    interval: 1m
    input_series:
      - {series: 'reach_budget_used{job="reach", agent="bot", budget="cost per month", each="agent", then="refuse"}', values: 0+38x10}
      - {series: 'reach_budget_max{job="reach", agent="bot", budget="cost per month", each="agent", then="refuse"}', values: 400x10}
      - {series: 'reach_budget_used{job="reach", agent="bot", budget="calls per day", each="user", then="approval"}', values: 0+10x10}
      - {series: 'reach_budget_max{job="reach", agent="bot", budget="calls per day", each="user", then="approval"}', values: 100x10}
      - {series: 'reach_budget_used{job="reach", agent="asks", budget="calls per day", each="agent", then="approval"}', values: 3x10}
      - {series: 'reach_budget_max{job="reach", agent="asks", budget="calls per day", each="agent", then="approval"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 8m, alertname: ReachBudgetNearlySpent}
      - {eval_time: 8m, alertname: ReachUserBudgetNearlySpent}
      - eval_time: 12m
        alertname: ReachBudgetNearlySpent
        exp_alerts:
          - exp_labels: {job: reach, agent: bot, budget: cost per month, each: agent, then: refuse, severity: warning}
            exp_annotations: {summary: bot has used 95% of its budget for cost per month.}
      - eval_time: 12m
        alertname: ReachUserBudgetNearlySpent
        exp_alerts:
          - exp_labels: {job: reach, agent: bot, budget: calls per day, each: user, then: approval, severity: info}
            exp_annotations: {summary: A user of bot has used 100% of the budget for calls per day. `reach status` names them.}
