"""The processes of `ddpjobs doctor`. They measure and print; `launch/doctor` reads the lines and judges."""
