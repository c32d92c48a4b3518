-- A caller has fetched a result's data, which may now be the first to go. Input: id.
kept.mark_delivered('reach:data:' .. input.id)
