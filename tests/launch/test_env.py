from ddpjobs.cluster.env import without_job


def test_a_new_job_inherits_the_users_settings_and_nothing_of_the_old_job():
    old_job = "SLURM_JOB_ID SLURM_NTASKS SRUN_CPUS_PER_TASK PMI_FD PMIX_RANK OMPI_COMM_WORLD_SIZE RANK MASTER_PORT"
    users = "SLURM_CONF SLURM_CLUSTERS SLURM_SACK_SOCKET SBATCH_ACCOUNT OMPI_MCA_btl PMIX_MCA_gds NCCL_DEBUG HOME"
    env = dict.fromkeys([*old_job.split(), *users.split(), "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"], "1")
    assert list(without_job(env | {"DDPJOBS_EXPORTED": "OMP_NUM_THREADS"})) == users.split()
