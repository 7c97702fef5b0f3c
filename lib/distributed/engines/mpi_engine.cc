#include "ampguard/distributed/engines/mpi_engine.h"

#include <ATen/ops/empty_like.h>
#include <mpi.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "ampguard/distributed/engines/watchdog.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {
namespace {

using namespace std::chrono_literals;

std::atomic<int> rank_in_job = -1;

void check_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  end_mpi_job(c10::str("MPI failed in ", call, ": ", text.data()));
}

bool mpi_has_ended() {
  int ended = 0;
  MPI_Finalized(&ended);
  return ended != 0;
}

// A launcher that MPI does not know leaves each process a job of its own, and all of them would train alone as rank 0.
void check_launcher() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (const char* name : {"WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    const char* started = std::getenv(name);
    TORCH_CHECK(size > 1 || started == nullptr || std::strtol(started, nullptr, 10) <= 1, "ampguard: ", name,
                " says that ", started,
                " processes were started, but MPI sees only this one. Start them with the mpiexec of the MPI that "
                "this program links, or with srun --mpi=pmi2 or --mpi=pmix. torchrun cannot start MPI programs. To "
                "train alone, unset ",
                name, ".");
  }
}

// MPI can start only once, so the session lives until exit and until the last engine is gone. A process that exits with
// an engine alive never ends MPI, which tells the launcher that it failed.
struct MpiSession {
  MpiSession() {
    int started = 0;
    MPI_Initialized(&started);
    ours = started == 0;
    // On a GPU, autograd's thread starts the reductions. `one_caller` keeps the threads apart.
    int level = MPI_THREAD_SINGLE;
    check_mpi(ours ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level) : MPI_Query_thread(&level),
              "starting");
    TORCH_CHECK(level >= MPI_THREAD_SERIALIZED,
                "ampguard: MPI has to be started with MPI_THREAD_SERIALIZED or above; or leave that to join_ranks()");
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    rank_in_job = rank;
    // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, while MPI still works.
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, finish_collectives, &attribute, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, attribute, this);
  }
  ~MpiSession() {
    if (mpi_has_ended()) return;
    MPI_Comm_delete_attr(MPI_COMM_SELF, attribute);
    if (ours) MPI_Finalize();
  }
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

  static std::shared_ptr<MpiSession> shared() {
    TORCH_CHECK(!mpi_has_ended(), "ampguard: join_ranks() after MPI_Finalize()");
    static const auto session = std::make_shared<MpiSession>();
    return session;
  }

  // MPI may be ended only once nothing is under way. All hooks run before any collective is waited for.
  static int finish_collectives(MPI_Comm /*self*/, int /*key*/, void* value, void* /*extra*/) {
    auto& session = *static_cast<MpiSession*>(value);
    for (const std::function<void()>& hook : session.finalize_hooks) hook();
    for (const auto& [engine, finish] : session.finishers) finish();
    return MPI_SUCCESS;
  }

  bool ours = false;
  int attribute = MPI_KEYVAL_INVALID;
  std::mutex one_caller;
  std::vector<std::function<void()>> finalize_hooks;
  std::map<const Collectives*, std::function<void()>> finishers;
};

// Moving data needs only the size of an element, and summing needs its type.
MPI_Datatype mpi_type(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return MPI_FLOAT;
  if (tensor.scalar_type() == at::kDouble) return MPI_DOUBLE;
  switch (tensor.element_size()) {
    case 1:
      return MPI_BYTE;
    case 2:
      return MPI_INT16_T;
    case 4:
      return MPI_INT32_T;
    case 8:
      return MPI_INT64_T;
    default:
      return MPI_C_DOUBLE_COMPLEX;
  }
}

class MpiEngine final : public Collectives {
 public:
  MpiEngine(int group, Seconds timeout) : watchdog_(timeout, end_mpi_job) {
    const auto watched = watchdog_.watch("join_ranks");
    session_ = MpiSession::shared();
    const std::scoped_lock lock(session_->one_caller);
    check_mpi(MPI_Comm_split(MPI_COMM_WORLD, group, rank_in_job, &communicator_), "join_ranks");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
    session_->finishers[this] = [this] {
      for (MPI_Request& request : requests_) wait_for(request, "MPI_Finalize");
    };
  }

  ~MpiEngine() override {
    const std::scoped_lock lock(session_->one_caller);
    session_->finishers.erase(this);
    if (!mpi_has_ended()) MPI_Comm_free(&communicator_);
  }
  MpiEngine(const MpiEngine&) = delete;
  MpiEngine& operator=(const MpiEngine&) = delete;

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string engine() const override { return "MPI"; }
  void set_timeout(Seconds timeout) override { watchdog_.set_timeout(timeout); }
  void end_job(const std::string& why) override { end_mpi_job(why); }

  void make_progress() override {
    const std::scoped_lock lock(session_->one_caller);
    for (MPI_Request& request : requests_) {
      if (!is_complete(request, "a collective")) return;
    }
  }

 private:
  // Once MPI has ended, finish_collectives() has completed every request.
  static bool is_complete(MPI_Request& request, const char* call) {
    int complete = 1;
    if (!mpi_has_ended()) check_mpi(MPI_Test(&request, &complete, MPI_STATUS_IGNORE), call);
    return complete != 0;
  }

  int call_mpi(Kind kind, const at::Tensor& output, const at::Tensor& input, int root, MPI_Request* request) const {
    void* to = output.data_ptr();
    const void* from = input.const_data_ptr();
    MPI_Datatype type = mpi_type(input);
    const auto count = static_cast<int>(std::min(output.numel(), input.numel()));
    switch (kind) {
      case Kind::kAllReduce:
        return MPI_Iallreduce(MPI_IN_PLACE, to, count, type, MPI_SUM, communicator_, request);
      case Kind::kReduceScatter:
        return MPI_Ireduce_scatter_block(from, to, count, type, MPI_SUM, communicator_, request);
      case Kind::kAllGather:
        return MPI_Iallgather(from, count, type, to, count, type, communicator_, request);
      default:
        return MPI_Ibcast(to, count, type, root, communicator_, request);
    }
  }

  Pending start(Kind kind, const at::Tensor& output, const at::Tensor& input, int root) override {
    TORCH_CHECK(!mpi_has_ended(), "ampguard: ", name_of(kind), " after MPI_Finalize()");
    TORCH_CHECK_VALUE(std::min(output.numel(), input.numel()) <= INT_MAX, "ampguard: MPI takes at most ", INT_MAX,
                      " elements from each rank in one ", name_of(kind));
    // Not every MPI can read a GPU's memory.
    const at::Tensor host_input = input.cpu();
    at::Tensor host_output = host_input;
    if (kind == Kind::kReduceScatter || kind == Kind::kAllGather) {
      host_output = output.is_cpu() ? output : at::empty_like(output, at::kCPU);
    }
    const auto watched = watchdog_.watch(name_of(kind));
    const std::scoped_lock lock(session_->one_caller);
    const auto request = requests_.insert(requests_.end(), MPI_REQUEST_NULL);
    check_mpi(call_mpi(kind, host_output, host_input, root, &*request), name_of(kind));
    return Pending([this, request, kind, output, host_output, kept_alive = host_input] {
      wait_for(*request, name_of(kind));
      forget(request);
      if (!output.is_cpu()) or_end_job(*this, [&] { output.copy_(host_output); });
    });
  }

  void forget(std::list<MPI_Request>::iterator request) {
    const std::scoped_lock lock(session_->one_caller);
    requests_.erase(request);
  }

  // MPI_Wait spins, which starves the rank that it waits for wherever ranks outnumber cores.
  void wait_for(MPI_Request& request, const char* call) {
    const auto watched = watchdog_.watch(call);
    for (const auto since = std::chrono::steady_clock::now();;) {
      {
        const std::scoped_lock lock(session_->one_caller);
        if (is_complete(request, call)) return;
      }
      const auto waited = std::chrono::steady_clock::now() - since;
      if (waited < 100us) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(waited < 1s ? 1us : 500us);
      }
    }
  }

  std::shared_ptr<MpiSession> session_;
  Watchdog watchdog_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  std::list<MPI_Request> requests_;
};

}  // namespace

std::unique_ptr<Collectives> make_mpi_engine(int group, Seconds timeout) {
  return std::make_unique<MpiEngine>(group, timeout);
}

int rank_on_this_machine(Seconds timeout) {
  Watchdog watchdog(timeout, end_mpi_job);
  const auto watched = watchdog.watch("join_ranks");
  const std::shared_ptr<MpiSession> session = MpiSession::shared();
  const std::scoped_lock lock(session->one_caller);
  check_launcher();
  MPI_Comm machine = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine), "join_ranks");
  int rank = 0;
  MPI_Comm_rank(machine, &rank);
  MPI_Comm_free(&machine);
  return rank;
}

void before_mpi_ends(std::function<void()> hook) {
  const std::shared_ptr<MpiSession> session = MpiSession::shared();
  const std::scoped_lock lock(session->one_caller);
  session->finalize_hooks.push_back(std::move(hook));
}

void keep_mpi_moving() {
  if (mpi_has_ended()) return;
  const std::shared_ptr<MpiSession> session = MpiSession::shared();
  const std::scoped_lock lock(session->one_caller);
  int found = 0;
  MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

void end_mpi_job(const std::string& why) {
  const bool joined = rank_in_job >= 0;
  const std::string who = joined ? c10::str("rank ", rank_in_job.load()) : "a rank";
  std::fputs(c10::str("ampguard: ", who, " is ending the job: ", why, "\n").c_str(), stderr);
  // The pause lets the launcher pass the line on, and lets the other waiting ranks print theirs.
  std::this_thread::sleep_for(200ms);
  // Another thread may be stuck inside MPI, and MPI_Abort would then wait behind it for ever.
  std::thread([] {
    std::this_thread::sleep_for(2s);
    std::_Exit(EXIT_FAILURE);
  }).detach();
  if (joined) MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace ampguard::internal
