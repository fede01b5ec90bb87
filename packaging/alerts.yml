# Prometheus alert rules. Scrape with `honor_labels: true`, so that `job` names preheat's job.
groups:
  - name: preheat
    rules:
      - alert: PreheatPeakAtRisk
        expr: preheat_job_peak_at_risk == 1 and preheat_job_next_peak_timestamp_seconds - time() < 86400
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Job {{ $labels.job }} may not be ready for its peak. `preheat status` says why."

      - alert: PreheatJobStale
        expr: preheat_job_concern{concern="stale"} == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job }} is well behind its schedule. See `preheat runs {{ $labels.job }}`."

      - alert: PreheatJobFailing
        expr: preheat_job_concern{concern="failing"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job }} keeps failing. See `preheat runs {{ $labels.job }}`."

      - alert: PreheatJobHeld
        expr: preheat_job_concern{concern="held"} == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Over half of the keys of job {{ $labels.job }} have no row. Their removal waits."

      - alert: PreheatJobPaused
        expr: preheat_job_concern{concern="paused"} == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job }} has been paused for an hour."

      - alert: PreheatCacheLost
        expr: increase(preheat_cache_losses_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Cache {{ $labels.cache }} was flushed, restarted or replaced."

      - alert: PreheatKeysNotBack
        expr: preheat_job_concern{concern="cache_lost"} == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Lost keys of job {{ $labels.job }} are not back. The cache may be too small."

      - alert: PreheatCacheDown
        expr: preheat_cache_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Cache {{ $labels.cache }} does not answer, or another installation uses it."

      - alert: PreheatPurgesPending
        expr: preheat_oldest_pending_purge_seconds > 30
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Cache {{ $labels.cache }} may be serving purged values."

      - alert: PreheatSourceDown
        expr: preheat_source_breaker_open == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The circuit breaker of source {{ $labels.source }} is open."

      - alert: PreheatChangesBehind
        expr: preheat_job_change_lag_seconds > 60
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Changed rows of job {{ $labels.job }} are not reaching the cache. `preheat status` says why."

      - alert: PreheatSlotGrowing
        expr: preheat_source_retained_wal_bytes > 1e9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The slot of source {{ $labels.source }} holds back over 1 GB of WAL. Look for a long transaction."

      - alert: PreheatStateDown
        expr: preheat_state_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The state database does not answer, so nothing runs and no purge is taken."

      - alert: PreheatReloadRefused
        expr: preheat_config_reload_ok == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The daemon refused its configuration, and still runs the one before."
