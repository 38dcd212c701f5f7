from ray_jobs.shadows import leave_out_working_folder

if __name__ == "__main__":
    leave_out_working_folder()
    from ray_jobs.cli import main

    raise SystemExit(main())
