"""The probes of `ddpjobs doctor`: processes that measure and print records, which `ddpjobs.doctor` evaluates."""
