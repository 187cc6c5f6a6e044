#pragma once

#include "shardsim/fuzz/campaign.h"
#include "shardsim/verify/targets/support.h"
#include "shardsim/verify/targets/target.h"
#include "tools/torchrec/peer_rules.h"

// A campaign against an outside program.
namespace shardsim::sim::fuzz {

struct TargetSpace {
  targets::Support support;
  const targets::Peer* avoided = nullptr;  ///< No case meets one of its rules, if given.
};

/// Makes the campaign generate what the target supports, and run it there. Each worker starts a
/// target of its own, and keeps it. Throws InputError if the space has nothing that it supports.
void aim_at_target(const targets::TargetOptions& target, const TargetSpace& space,
                   CampaignOptions& options);

/// Has the target write a script for each failure that is a check's finding. What goes wrong with
/// that becomes the failure's remark.
void ask_for_scripts(targets::TargetOptions target, CampaignResult& result);

}  // namespace shardsim::sim::fuzz
