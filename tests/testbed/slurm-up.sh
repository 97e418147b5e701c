#!/usr/bin/env bash
# Usage: [TESTBED_ACCOUNTING=1] [TESTBED_MIN_JOB_AGE=SECONDS] [TESTBED_PREPARE=SCRIPT] slurm-up.sh STATE_DIR
# A three-node Slurm cluster with fake typed GPUs and an SSH login node on 127.0.0.1.
# With accounting there is a second cluster, annex, which has one node and no GRES.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
claim slurm
ACCOUNTING=${TESTBED_ACCOUNTING:-0}
MIN_JOB_AGE=${TESTBED_MIN_JOB_AGE:-300}
[[ $ACCOUNTING == [01] ]] || die "TESTBED_ACCOUNTING must be 0 or 1"
[[ $MIN_JOB_AGE =~ ^[0-9]+$ ]] || die "TESTBED_MIN_JOB_AGE must be a number of seconds"

if running && [[ -s $STATE/env ]]; then
    [[ $(<"$STATE/options") == "$ACCOUNTING $MIN_JOB_AGE" ]] ||
        die "already up with other options; run slurm-down.sh first"
    exec cat "$STATE/env"
fi
need slurmctld slurmd slurm-client munge openssh-server openssh-client iproute2 procps python3 rsync socat tini
((!ACCOUNTING)) || need slurmdbd mariadb-server-core mariadb-client-core
stop
trap 'stop; login_remove' EXIT

# Every start is a new cluster: empty queue, empty database, job ids from 1.
rm -rf "${STATE:?}"/{etc,spool,db,dev,*.log}
mkdir -p "$STATE"/{etc,spool/ctld,dev}
echo "$ACCOUNTING $MIN_JOB_AGE" >"$STATE/options"
login_create

cat >"$STATE/etc/slurm.conf" <<CONF
ClusterName=testbed
SlurmctldHost=login(127.0.0.1)
SlurmUser=root
StateSaveLocation=$STATE/spool/ctld
SlurmdSpoolDir=$STATE/spool/%n
SlurmctldPidFile=$STATE/spool/slurmctld.pid
SlurmdPidFile=$STATE/spool/%n.pid
SlurmdLogFile=$STATE/%n.log
# The cgroup plugins need a delegated hierarchy, which test machines often lack.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
# The nodes claim more CPUs and memory than the machine has.
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=512
GresTypes=gpu
JobSubmitPlugins=lua
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
# How long squeue and scontrol remember a finished job.
MinJobAge=$MIN_JOB_AGE
# Short delays keep tests quick. The defaults are 30 and 3 seconds.
KillWait=5
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PartitionName=gpu Nodes=ALL Default=YES MaxTime=08:00:00 State=UP
PartitionName=urgent Nodes=ALL PriorityTier=10 State=UP
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
# Without cgroups, memory limits are enforced by polling.
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=2
JobAcctGatherParams=OverMemoryKill
CONF

NODES=(node1 node2 node3)
# h100 is on two nodes so that a multi-node job can ask for a single type.
GPUS=("p100:2 v100:2" "h100:2 nvidia_h200:2" "h100:2 nvidia_l40s:2")
printf '127.0.0.1 localhost login\n' >"$STATE/etc/hosts"
for i in "${!NODES[@]}"; do
    node=${NODES[i]} address=127.0.0.$((11 + i)) gres='' device=0
    for spec in ${GPUS[i]}; do
        gres+=,gpu:$spec
        # Nodes never become idle if their GPUs lack device files. These act as /dev/null.
        for ((n = 0; n < ${spec#*:}; n++, device++)); do
            mknod "$STATE/dev/$node-nvidia$device" c 1 3
            echo "NodeName=$node Name=gpu Type=${spec%:*} File=$STATE/dev/$node-nvidia$device"
        done >>"$STATE/etc/gres.conf"
    done
    echo "NodeName=$node NodeAddr=$address Port=$((17001 + i)) CPUs=8 RealMemory=65536 Gres=${gres#,}" \
        >>"$STATE/etc/slurm.conf"
    echo "$address $node" >>"$STATE/etc/hosts"
done

cat >"$STATE/etc/job_submit.lua" <<'LUA'
-- 22.05 does not export this code to Lua, and returning nil would accept the job.
local ESLURM_INVALID_GRES = 2072

-- Site rule: every --gres GPU request names a type. Slurm passes "gres:gpu[:TYPE][:COUNT]".
function slurm_job_submit(job, partitions, uid)
    for request in (job.tres_per_node or ""):gmatch("[^,]+") do
        local gres = request:gsub("^gres[:/]", "")
        if gres == "gpu" or gres:match("^gpu:%d+$") then
            slurm.log_user("GPU type required: use --gres=gpu:TYPE:COUNT")
            return ESLURM_INVALID_GRES
        end
    end
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end
LUA

# Slurm daemons listen on every address, so they get a network with nothing but loopback.
box_up --net --uts
in_box hostname login
in_box ip link set lo up
# Slurm resolves with AI_ADDRCONFIG, which fails while 127.0.0.1 is the only IPv4 address.
in_box ip address add 127.0.0.2/8 dev lo
# Private mounts put everything at its default path without touching the host's files.
mkdir -p /etc/slurm /run/munge
in_box mount --bind "$STATE/etc" /etc/slurm
in_box mount --bind "$STATE/etc/hosts" /etc/hosts
in_box mount -t tmpfs -o mode=755 tmpfs /run/munge

in_box sh -ec "${TESTBED_PREPARE:-:}"

in_box mungekey --create --keyfile /run/munge/key
spawn munged munged --foreground --key-file /run/munge/key --seed-file /run/munge/seed
wait_for 15 munged in_box munge --no-input

if ((ACCOUNTING)); then
    install -d -m 700 -o nobody "$STATE/db"
    # Without grant tables no system schema is needed. It then asks for no password, so it
    # runs unprivileged and only the box can reach its port.
    spawn mariadb mariadbd --no-defaults --user=nobody --datadir="$STATE/db" --socket="$STATE/db/socket" \
        --skip-grant-tables --bind-address=127.0.0.1 --innodb-flush-log-at-trx-commit=0
    wait_for 60 MariaDB mariadb --no-defaults --socket="$STATE/db/socket" --execute 'select 1'
    install -m 600 /dev/stdin "$STATE/etc/slurmdbd.conf" <<CONF
DbdHost=localhost
SlurmUser=root
PidFile=$STATE/spool/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
CONF
    cat >>"$STATE/etc/slurm.conf" <<CONF
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStorageTRES=gres/gpu
CONF
    spawn slurmdbd slurmdbd -D
    wait_for 60 slurmdbd in_box sacctmgr show cluster
fi

spawn slurmctld slurmctld -D
wait_for 60 slurmctld in_box sinfo
for node in "${NODES[@]}"; do
    # A host name per daemon makes `hostname` in a job tell where it ran.
    spawn "$node" unshare --uts sh -c "hostname $node && exec slurmd -N $node"
done
all_idle() { [[ $(in_box sinfo --noheader --format '%D %t') == "${#NODES[@]} idle" ]]; }
wait_for 60 "idle nodes" all_idle

if ((ACCOUNTING)); then
    mkdir -p "$STATE"/{etc,spool}/annex
    {
        grep -Ev '^(ClusterName|StateSaveLocation|SlurmctldPidFile|GresTypes|JobSubmit|Preempt|(Partition|Node)Name)|TRES' \
            "$STATE/etc/slurm.conf"
        cat <<CONF
ClusterName=annex
SlurmctldPort=6827
StateSaveLocation=$STATE/spool/annex
SlurmctldPidFile=$STATE/spool/annex.pid
NodeName=annex1 NodeAddr=127.0.0.21 Port=17021 CPUs=32 RealMemory=65536
PartitionName=whole Nodes=ALL Default=YES State=UP
CONF
    } >"$STATE/etc/annex/slurm.conf"
    echo "127.0.0.21 annex1" >>"$STATE/etc/hosts"
    annex=(env SLURM_CONF=/etc/slurm/annex/slurm.conf)
    spawn annex "${annex[@]}" slurmctld -D
    wait_for 60 "annex's slurmctld" in_box "${annex[@]}" sinfo
    spawn annex1 "${annex[@]}" unshare --uts sh -c "hostname annex1 && exec slurmd -N annex1"
    annex_idle() { in_box sinfo --clusters annex --noheader --format %t | grep -x idle; }
    wait_for 60 "annex's node" annex_idle
fi

# The only way in from outside: socat listens on the host's loopback and hands each
# connection to an sshd inside the box. It shares the box's pids, so it ends with the box.
nsenter --target "$(recorded_pid)" --pid --mount --uts setsid --fork \
    socat "TCP-LISTEN:$PORT,bind=127.0.0.1,reuseaddr,fork,nodelay,backlog=128" \
    "EXEC:nsenter --net=/proc/1/ns/net /usr/sbin/sshd -i -e -f $STATE/sshd_config,nofork" \
    </dev/null >"$STATE/sshd.log" 2>&1
wait_for 15 "the login node" login_ssh sinfo

# For tests that run Slurm's commands locally instead of over SSH.
cat >"$STATE/run" <<WRAPPER
#!/usr/bin/env bash
source $(realpath "$(dirname "$0")")/lib.sh $STATE
running || die "the cluster is down"
exec nsenter --target "\$(recorded_pid)" --pid --mount --net --uts --wdns="\$PWD" \\
    setpriv --reuid $LOGIN --regid $LOGIN --init-groups --reset-env -- "\$@"
WRAPPER
chmod +x "$STATE/run"

trap - EXIT
login_emit TESTBED_SLURM "TESTBED_SLURM_RUN=$STATE/run"
